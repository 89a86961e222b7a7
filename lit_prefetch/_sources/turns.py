"""Keep the random draws of a user's loader and of the step in the order that one thread would give them.

A batch is read *in turn* if the consumer waits for it, so that it draws from the process's generators as in stock
code. A batch that is read *ahead* draws from a copy of torch's generator. When it is handed over, the process's
generator takes the copy's state. The numbers are then stock's, provided that nothing else has drawn meanwhile.
"""

import math
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch

from lit_prefetch._adapters import torch_internals
from lit_prefetch._core.errors import log
from lit_prefetch._core.generators import TORCH, Generators, States, changed
from lit_prefetch._core.keys import derive, digest
from lit_prefetch._core.private_rng import PrivateRandom

T = TypeVar("T")

# What the step draws from is measured before the batch with this number. Lightning takes the first two batches of an
# unsized loader before its first step.
_MEASURED_BEFORE = 2


def _never() -> float:
    return math.inf


class TurnRules(NamedTuple):
    """What the consumer knows of the other draws in its process."""

    # Whether the draws must be stock's even if the step draws too.
    exact: bool = False
    # Whether other loaders are read for the same step.
    beside_others: bool = False
    # Call it as a batch is handed over. It says how many more are taken before a validation, which draws.
    batches_until_break: Callable[[], float] = _never


@dataclass
class Habits:
    """What a loader's passes have shown so far."""

    name: str
    # The generators that the loader draws from in this process.
    of_loader: set[str] = field(default_factory=set)
    # Those that other code draws from between two batches. It is `None` until that is measured.
    of_step: set[str] | None = None
    has_said_inline: bool = False
    has_warned: bool = False

    @property
    def shared(self) -> set[str]:
        """The generators that both are known to draw from."""
        return self.of_loader & (self.of_step or set())


class _Read(NamedTuple):
    in_turn: bool
    before: States
    after: States


class Turns:
    """Decides how far one pass may be read ahead. ``read`` may run on any one thread, and the rest is the consumer's.

    It never depends on the timing of threads, so the draws are the same in every run.
    """

    def __init__(self, habits: Habits, rules: TurnRules, generators: Generators) -> None:
        """``generators`` are those of the process that the loader may draw from."""
        # Seeds the private generator, for a loader and a step that both draw from torch's.
        self.key = 0
        # Whether the first batch's draws may be those that start a pass, such as the seed of a shuffle.
        self.first_batch_may_shuffle = True
        self._habits = habits
        self._rules = rules
        self._generators = generators
        self._watched_ahead = generators if rules.exact else Generators.of_torch()
        self._reads: deque[_Read] = deque()
        self._begun = 0
        self._handed_over = 0
        self._awaited = 0
        # The number of the next batch that is read in turn.
        self._next_turn: float = 0
        self._private = PrivateRandom()
        # Whether the private generator is a copy that the process's generator follows.
        self._is_copy = False
        self._must_measure = rules.exact and bool(generators.names)
        # The states at the latest hand-over, if the step is the only code that runs until the next batch.
        self._before_step: States | None = None

    @property
    def allowed(self) -> float:
        """How many batches may be read past those that were handed over."""
        return max(0, self._next_turn - self._handed_over)

    def await_batch(self) -> None:
        """Call before waiting for a batch."""
        self._awaited = self._handed_over

    def read(self, next_item: Callable[[], T]) -> T:
        number = self._begun
        self._begun += 1
        if number >= self._next_turn and number == self._awaited:
            return self._watch(next_item, self._generators, in_turn=True)
        with self._private:
            return self._watch(next_item, self._watched_ahead, in_turn=False)

    def _watch(self, next_item: Callable[[], T], generators: Generators, in_turn: bool) -> T:
        before = generators.capture()
        item = next_item()
        self._reads.append(_Read(in_turn, before, generators.capture()))
        return item

    def hand_over(self) -> bool:
        """Call after each batch, and at the end of the pass. Return whether there is a new limit for the threads."""
        if not self._reads:  # The pass was closed.
            return False
        read = self._reads.popleft()
        number = self._handed_over
        self._handed_over += 1
        if not read.in_turn:
            return self._take_over_draws(read)
        self._learn(read, number)
        until_break = self._rules.batches_until_break()
        self._before_step = read.after if until_break else None
        if self._may_read_ahead():
            self._plan_read_ahead(read.after, until_break)
        return True

    def _learn(self, read: _Read, number: int) -> None:
        habits = self._habits
        drawn = changed(read.before, read.after)
        if drawn:
            self._must_measure = True
        if number or not self.first_batch_may_shuffle:
            habits.of_loader |= drawn
        if habits.of_step is None and number >= _MEASURED_BEFORE and self._before_step is not None:
            habits.of_step = changed(self._before_step, read.before)

    def _may_read_ahead(self) -> bool:
        habits = self._habits
        rules = self._rules
        # Only torch's generator has a private stand-in.
        clashes = habits.shared - {TORCH}
        if clashes or (habits.of_loader and (rules.exact or rules.beside_others)):
            self._say_inline()
            return False
        return habits.of_step is not None or not self._must_measure

    def _plan_read_ahead(self, states: States, until_break: float) -> None:
        habits = self._habits
        self._private = PrivateRandom(derive(self.key, self._handed_over))
        self._is_copy = TORCH not in habits.shared
        if self._is_copy:
            with self._private:
                Generators.of_torch().restore(states)
        stops_at_break = habits.of_loader or self._rules.exact
        self._next_turn = self._handed_over + until_break if stops_at_break else math.inf

    def _take_over_draws(self, read: _Read) -> bool:
        habits = self._habits
        drawn = changed(read.before, read.after)
        # The thread shares the other generators with the step, whose draws would look like its own.
        drawn -= (habits.of_step or set()) - {TORCH}
        if not drawn:
            return False
        habits.of_loader |= drawn
        is_stocks = drawn == {TORCH}
        if TORCH in drawn:
            is_stocks &= self._follow_copy(read)
        if not self._rules.exact:
            return False
        if not is_stocks:
            self._warn_of_late_draws()
        self._next_turn = 0
        return True

    def _follow_copy(self, read: _Read) -> bool:
        """Move torch's generator past a batch's draws. Return false if other code has drawn before them."""
        if not self._is_copy:
            return False
        generator = Generators.of_torch()
        if generator.capture()[TORCH] == read.before[TORCH]:
            generator.restore(read.after)
            return True
        self._is_copy = False
        self._habits.of_step = {TORCH, *(self._habits.of_step or ())}
        # The loader goes on with the copy. The step must not get the same numbers.
        torch_internals.jump_generator(derive(self.key, digest(torch.get_rng_state().numpy())))
        return False

    def _say_inline(self) -> None:
        if not self._habits.has_said_inline:
            self._habits.has_said_inline = True
            log.warning(
                "lit_prefetch: %s draws random numbers in the training process, so it is read on the training thread "
                "to keep them in order. Worker processes (num_workers) load ahead all the same.",
                self._habits.name,
            )

    def _warn_of_late_draws(self) -> None:
        if not self._habits.has_warned:
            self._habits.has_warned = True
            warnings.warn(
                f"Random numbers were drawn while {self._habits.name} was read ahead, though its first batches drew "
                "none. If they were its own, a resume may not restore those of these few batches. It is read on the "
                "training thread from now on; depth=0 does that from the start.",
                stacklevel=2,
            )
