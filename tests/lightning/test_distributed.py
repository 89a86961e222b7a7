import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from tests.helpers import ROOT, Drawing, Recorder, encode, flat, free_port, ids, run, trainer, write_image_records
from tests.samplers.cases import CASES, DEPEND_ON_WORLD_SIZE
from tests.scripts import run_script

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "tests/lightning/on_two_ranks.py"


def results(name):
    with open(f"{name}.0.json") as first, open(f"{name}.1.json") as second:
        return json.load(first), json.load(second)


def both(name, stage):
    return sorted(index for rank in results(name) for index in flat(rank[stage]))


def warned(name, text):
    return any(text in warning for rank in results(name) for warning in rank["warnings"])


def check_callback_and_exactness():
    for stock, ours in zip(results("stock"), results("callback"), strict=True):
        assert (ours["train"], ours["weights"]) == (stock["train"], stock["weights"])
    first, second = results("exact")
    assert len(first["train"]) == len(second["train"]) == 6 and len(first["val"]) == len(second["val"])
    assert both("exact", "train") == both("exact", "val") == sorted(list(range(9)) * 2)
    assert (first["mean_epoch"], first["metric"], first["sum"], first["all"]) == (4, 4, 36, list(range(9)))


def write_two_columns():
    greys = {"dark": 10, "light": 200}
    columns = {name: [encode(Image.new("L", (16, 16), grey), "PNG")] * 16 for name, grey in greys.items()}
    pq.write_table(pa.table({**columns, "label": [0] * 16}), "rows.parquet")


def check_caches():
    assert results("cached") == ([True] * 12, [True] * 12)
    for rank in results("images-columns"):
        assert flat(rank["train"]) == ([10] * 8 + [200] * 8) * 2
    # The ranks swap images from epoch to epoch, and still each is decoded once.
    assert results("lookups") == ([24, 12], [24, 12])


def test_ddp(folder):
    write_two_columns()
    caches = ("node_cache", "two_columns", "callbacks_cache")
    done = run_script(
        SCRIPT, "ddp", 1, *caches, "callback", "exact", "padding", "streams", "fused", "without_lightnings_sampler"
    )
    check_caches()
    assert both("sharded", "train") == list(range(8))
    assert warned("sharded", "use_distributed_sampler=False does not apply")
    assert both("whole", "train") == sorted(list(range(8)) * 2)
    assert not warned("whole", "use_distributed_sampler")
    for stock, ours in zip(results("images-stock"), results("images-fused"), strict=True):
        assert (ours["train"], ours["weights"]) == (stock["train"], stock["weights"])
    check_callback_and_exactness()
    assert "was the slowest" in done.stdout

    for name, values in (("batch_of_one", [1, 2, 3, 4, 5]), ("one_sample", [7])):
        mean, rank = sum(values) / len(values), results(name)[0]
        assert (rank["mean_epoch"], rank["metric"], rank["sum"], rank["all"]) == (mean, mean, sum(values), values)
        assert warned(name, "padding")
    assert both("predict", "predictions") == [0, 1, 2]

    first, second = results("uneven")
    assert len(first["train"]) == len(second["train"]) == 5 and warned("uneven", "5 samples on rank 1")
    assert first["all"] == [0, 1, 2, *range(100, 108)] and first["sum"] == sum(first["all"])
    assert both("unsharded", "train") == list(range(12)) and warned("unsharded", "duplicates")
    assert results("unsharded")[0]["all"] == list(range(9))
    assert results("one_batch")[0]["all"] == [3, 4]
    assert len(both("uneven_callback", "train")) == 20 and warned("uneven_callback", "5 samples on rank 1")


def test_model_parallelism_and_agreement(folder):
    fsdp2 = ["fsdp2"] if hasattr(torch.cpu.Stream, "record_event") else []  # An older torch has none on the CPU.
    run_script(SCRIPT, "ddp", 1, "exact", *fsdp2, "tensor_parallel", "agreement")
    for kind in ("PrefetchDataModule", "DataLoader"):
        if fsdp2:
            assert both(f"fsdp2-{kind}", "train") == sorted(list(range(8)) * 2)
        first, second = results(f"tensor-{kind}")
        assert first["train"] == second["train"] and sorted(flat(first["train"])) == sorted(list(range(8)) * 2)
    for rank in results("agreement"):
        assert rank["votes"] == [[True, True], [True, False], [False, False]]
        assert "the ranks see different data" in rank["error"]
    assert [rank["requeued"] for rank in results("agreement")] in ([[2], [2]], [[3], [3]])


def test_each_rank_decodes_its_own_files(folder):
    pytest.importorskip("triton")
    done = run_script(SCRIPT, "ddp", 1, "decoding")
    for expected, ours in zip(results("images-cpu"), results("images-gpu"), strict=True):
        assert (ours["train"], ours["weights"]) == (expected["train"], expected["weights"])
    assert "Images decoded on the GPU: 12 (100%). On the CPU: 0." in done.stdout


def test_ddp_spawn():
    run_script(SCRIPT, "ddp_spawn", 1, "callback", "exact")
    check_callback_and_exactness()


def test_two_torchrun_nodes():
    pytest.importorskip("nvidia.dali")
    write_image_records("records", range(9))
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with ThreadPoolExecutor(2) as pool:
        nodes = [[*launcher, f"--node-rank={node}", SCRIPT, "ddp", 2, "callback", "exact", "others"] for node in (0, 1)]
        list(pool.map(lambda arguments: run(*arguments), nodes))
    check_callback_and_exactness()

    batches = [ids(batch) for rank in results("batch_sampler") for batch in rank["train"]]
    assert all(list(Counter(index // 4 for index in batch).values()) == [4, 4] for batch in batches)
    assert both("batch_sampler", "train") == sorted(list(range(32)) * 2)
    first, second = results("tensor_parallel")
    assert first["train"] == second["train"] and len(flat(first["train"])) == 12
    assert both("dali", "train") == both("dali", "val") == sorted(list(range(9)) * 2)


def check_token_budget():
    first, second = results("texts-unbroken")
    assert len(first["train"]) == len(second["train"])
    assert both("texts-unbroken", "train") == both("texts-unbroken", "val") == sorted(list(range(90)) * 2)
    assert first["mean_epoch"] == pytest.approx(44.5)
    for whole, rest in zip((first, second), results("texts-resumed"), strict=True):
        assert (rest["train"], rest["weights"]) == (whole["train"][7:], whole["weights"])


def test_every_sampler_resumes_on_two_ranks_and_on_one():
    run_script(SCRIPT, "ddp", 1, "resume", "token_budget")
    check_token_budget()
    for name, case in CASES.items():
        unbroken = results(f"unbroken-{name}")
        for whole, rest in zip(unbroken, results(f"resumed-{name}"), strict=True):
            assert (rest["train"], rest["weights"]) == (whole["train"][7:], whole["weights"]), name
        if name not in DEPEND_ON_WORLD_SIZE:
            (train, sampler), model = case(), Recorder()
            data = PrefetchDataModule(train, sampler=sampler, batch_size=4, num_workers=0)
            trainer().fit(model, data, ckpt_path=f"{name}.ckpt")
            joined = [a + b for a, b in zip(unbroken[0]["train"], unbroken[1]["train"], strict=True)]
            assert model.seen["train"] == joined[7:], name


def test_each_rank_resumes_with_its_own_draws():
    run_script(SCRIPT, "ddp", 1, "exact_resume", "lone_checkpoint", "gathering", "with_fabric")
    for name in ("inline", "workers", "datamodule"):
        for whole, rest in zip(results(f"whole-{name}"), results(f"rest-{name}"), strict=True):
            assert len(rest["train"]) == 17
            assert (rest["train"], rest["weights"]) == (whole["train"][13:], whole["weights"]), name
        assert not warned(f"rest-{name}", "could not be restored")

    for whole, rest in zip(results("lone"), results("after-lone"), strict=True):
        assert flat(rest["train"]) == flat(whole["train"][13:])
    assert warned("after-lone", "the checkpoint lacks the state of rank 1")

    with pytest.warns(UserWarning, match="the checkpoint is from 2 ranks, and there are now 1"):
        loader = DataLoader(Drawing(80), 8, shuffle=True)
        trainer(callbacks=[PrefetchCallback(resume=True)]).fit(Recorder(), loader, ckpt_path="alone.ckpt")

    for stock, padded in zip(results("gather-stock"), results("gather-padded"), strict=True):
        assert (padded["val"], padded["gathered"]) == (stock["val"], stock["gathered"])
    assert sorted(torch.tensor(results("gather-even")[0]["gathered"]).flatten().tolist()) == list(range(12))
    assert len(both("gather-padded-train", "train")) == 10
    assert set(both("gather-padded-train", "train")) == set(range(9))
    for in_validation, in_training in results("gather-errors"):
        assert "all_gather needs tensors of one size, but rank 0 has [6] and rank 1 has [5]" in in_validation
        assert "pad_ranks=True" in in_training

    first, second = results("fabric")
    for kind in ("Loader", "DataLoader"):
        assert first[kind]["length"] == 5
        assert first[kind]["passes"][0] != first[kind]["passes"][1]
        for own, other in zip(first[kind]["passes"], second[kind]["passes"], strict=True):
            assert sorted(own + other) == list(range(40))
    for rank in (first, second):
        assert rank["DataLoader"]["passes"] == rank["stock"]
        assert rank["rest"] == rank["whole"][3:]


def test_a_last_batch_of_one_sample_that_batch_norm_refuses_names_the_options():
    done = run_script(SCRIPT, "ddp", 1, "lone_sample", check=False)
    assert sorted(path.name for path in Path().glob("trained*")) == ["trained with drop_last", "trained with pad_ranks"]
    assert re.search(r"more than 1 value per channel.*drop_last.*pad_ranks", done.stderr)
