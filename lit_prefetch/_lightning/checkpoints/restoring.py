"""Put a checkpoint's random state back: the process's generators, and the passes of the loaders that are replayed."""

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._lightning.checkpoints.resume import Resume
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.feeding.proxy import Wrapped
from lit_prefetch._lightning.run import Run
from lit_prefetch._rng.generators import Generators
from lit_prefetch._user_loader.replay import run_state
from lit_prefetch._user_loader.replay.replay import StateDict
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.iterators import length_of


def restore(resume: Resume, feeds: Feeds, run: Run) -> None:
    """Call where the loop is at the checkpoint's point. A collective."""
    trainer = run.trainer
    stored = resume.random_state
    assert stored is not None
    resume.random_state = None
    state, losses = run_state.own_state(stored, trainer.global_rank, trainer.world_size, run.ranks.gather)

    if stored["validation_workers"]:
        lightning_internals.set_up_validation(trainer)
        feeds.start_validation_workers(stored["validation_workers"])
    if feeds.options.resume:
        losses += _resume_loaders(resume, feeds.of("train"), state.loaders)
    if resume.has_replays:
        lightning_internals.set_reload_epochs(trainer, *stored["reload_epochs"])
        if not resume.progress.is_between_passes:
            lightning_internals.restart_train_iterator(trainer)
        elif not resume.progress.step:
            lightning_internals.start_iterator_as_usual(trainer)
    losses += run_state.restore_generators(Generators.of_process(trainer.strategy.root_device), state.generators)
    if trainer.is_global_zero:
        report(losses, feeds)


def report(losses: list[str], feeds: Feeds) -> None:
    """Only ``resume=True`` promises a warning. A DataModule's batches do not depend on any of this."""
    if feeds.options.resume:
        run_state.warn_of_losses(losses)
    elif losses:
        log.warning("lit_prefetch: %s", run_state.describe_losses(losses))


def _resume_loaders(resume: Resume, loaders: list[Wrapped], states: list[StateDict | None]) -> list[str]:
    """Return what is lost, other than what each replay reports itself."""
    if len(states) != len(loaders):
        return [f"the train loaders' order and draws, as there were {len(states)} and are now {len(loaders)}"]
    losses = []
    for wrapped, state in zip(loaders, states, strict=True):
        name = wrapped.source.name
        if wrapped.replay is None:
            if _has_draws_outside_its_state(wrapped, resume):
                losses.append(f"{name}: the random draws that its own state_dict leaves out, if it makes any")
        elif state is None:
            losses.append(f"{name}: its order and draws, as the checkpoint was saved without resume=True")
        else:
            wrapped.replay.resume_from(state)
            wrapped.replay.start_persistent_workers()
    return losses


def _has_draws_outside_its_state(wrapped: Wrapped, resume: Resume) -> bool:
    """Whether a user's loader with a state of its own may draw where the process's generators do not reach."""
    loader = wrapped.loader
    if wrapped.capabilities.has_cursor:
        return False
    if not resume.point.mid_epoch:
        return bool(getattr(loader, "persistent_workers", False))
    # Lightning had already taken the next batch of an unsized loader.
    return bool(getattr(loader, "num_workers", 0)) or length_of(loader) is None
