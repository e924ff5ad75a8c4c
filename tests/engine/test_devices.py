"""Everything on pretend GPUs: no operation mixes devices, and transfers do not grow with problems or layers."""

import sys

import gpu
import pytest
import tiny
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from pandas.testing import assert_frame_equal
from pretend import Pretend, placed
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import carrylens
from carrylens import Edit
from carrylens.addition.algorithm.ladder import Ladder
from carrylens.addition.algorithm.steps import Steps, Zeroing
from carrylens.addition.arithmetic.sampling import both_kinds
from carrylens.addition.opening import SumOpening
from carrylens.addition.source import SumVariable
from carrylens.addition.sums.digits import dependence
from carrylens.engine import devices
from carrylens.engine.saved import SavedModel
from carrylens.study.units import Work
from carrylens.study.variable_source import variable_sizes

PROMPTING = carrylens.Prompting(template=tiny.ADDER_TEMPLATE)
PAIRS = [("Tom met Ann so", "Sam met Ann to", "xy", "y"), ("A red hat", "A big hat", "q", "r")]


@pytest.fixture(autouse=True)
def much_memory(monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda _: 2**32)


def on_gpus(model, count=1):
    """With two, the last layer and what follows it are on the second, as accelerate would put them."""
    first, second = torch.device("cuda:0"), torch.device(f"cuda:{count - 1}")
    placed([*model.parameters(), *model.buffers()], first)
    for module in (model.model.layers[-1], model.model.norm, model.lm_head) if count > 1 else ():
        placed([*module.parameters()], second)
        hook = AlignDevicesHook(second)
        hook.init_hook = lambda same: same
        add_hook_to_module(module, hook)
    return model


def test_the_pretence_refuses_what_cuda_would():
    with Pretend(), pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, device="cuda") + torch.ones(2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [1, 2])
def test_a_study_a_fit_patches_and_decoding(count, adder, tmp_path):
    def results(stock, out):
        model = carrylens.open_model(stock, tokenizer=tiny.tokenizer(), prompting=PROMPTING)
        scope = carrylens.Scope(
            depths=(1,),
            pairs=2,
            problems=2,
            lengths=(2,),
            sums=2,
            add=("fits", "circuit"),
            skip=("algorithm",),
            force=True,
        )
        calibration = carrylens.Calibration(pairs=2, problems=8, steps=2, heads=4)
        tables = carrylens.run_study(model, out=tmp_path / out, scope=scope, calibration=calibration).tables
        patches = carrylens.patch(model, PAIRS, site="key", candidates=3, freeze="L1MLP").frame
        return tables | {"patches": patches}, model.generate("12+34=", edits=Edit.mean("L1H0", ["1+1="]), max_tokens=3)

    expected = results(AutoModelForCausalLM.from_pretrained(adder), "cpu")
    stock = on_gpus(AutoModelForCausalLM.from_pretrained(adder), count)
    with Pretend():
        found = results(stock, "gpu")
    assert found[1] == expected[1]
    for name in ("behaviour", "effects", "ablation", "answers", "neuron_tests", "patches"):
        assert_frame_equal(found[0][name], expected[0][name], atol=1e-4, obj=name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "work",
    [
        lambda model, count: carrylens.trace(model, count=count, method="exact"),
        lambda model, count: carrylens.trace(model, count=count, candidates=2),
        lambda model, count: carrylens.ablate(model, "L0H0 L1H1", count=count),
    ],
)
def test_transfers_grow_with_neither_problems_nor_layers(work):
    def transfers(layers, count):
        stock = on_gpus(tiny.model(num_hidden_layers=layers, initializer_range=0.05))
        with Pretend() as counter:
            model = carrylens.open_model(stock, tokenizer=tiny.tokenizer())
            counter.transfers = 0
            work(model, count)
        return counter.transfers

    assert transfers(8, 32) <= 1.2 * transfers(2, 4)


def test_a_container_s_limit_counts_and_its_cached_files_are_free(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    told = {"max": "1000\n", "current": "700\n", "stat": "anon 400\nactive_file 100\ninactive_file 200\n"}
    for name, text in told.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert devices.free_bytes(torch.device("cpu")) == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert devices.free_bytes(torch.device("cpu")) > 2**20


def test_a_model_on_several_gpus_is_budgeted_from_the_fullest(monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda device: (8, 2)[device.index] * 2**30)
    assert devices.Budget.of(None, [torch.device("cuda:0"), torch.device("cuda:1")]).size == 2**30


def test_packed_weights_count_as_large_as_they_are_unpacked_on_a_cpu(adder, tmp_path):
    weights = {"a.weight": torch.zeros(100, dtype=torch.float8_e4m3fn), "b_blocks": torch.zeros(10, dtype=torch.uint8)}
    save_file(weights | {"c.qweight": torch.zeros(3, dtype=torch.int32)}, file := tmp_path / "model.safetensors")
    assert SavedModel.find(str(adder), None)._sizes([file], torch.device("cpu")) == (120, 12)


@pytest.mark.filterwarnings("ignore")
def test_the_variables_and_the_ladder_mix_no_devices(adder):
    sums = both_kinds(1, 6, "test")

    def results(stock):
        model = carrylens.open_model(stock, tokenizer=tiny.tokenizer(), prompting=PROMPTING)
        sizes = variable_sizes(16) | {
            "variables": ["carry"],
            "digits": [1],
            "groups": [1],
            "recorded": ["L1ATT", "L*H*"],
        }
        swaps = SumVariable(width=2, fixed=sizes, work=Work(model)).recorded("carry", "test")
        found = [[swaps.fit("L1ATT", 1, swaps, 2)], swaps.choose("head", swaps, 2)]
        with SumOpening(model).open() as (_, engine):
            steps = Steps.of(engine, sums)
            ladder = Ladder({"L1H0": "x"}, {"L1H1": (steps.record("L1H1")[0].tolist(),) * 2})
            zeroed = steps.to_zero(ladder.edits("pointer"), steps, Zeroing(0.01, most=1, steps=2), 0)
            looks, _ = steps.read(["L0H0", "L1H1"], shift=1)
            climbed = steps.climb(ladder).assign(zeroed=str(zeroed), looks=looks.mean())
        return [
            *map(swaps.test, found),
            *map(swaps.test_random, found),
            swaps.test(swaps.fit_inside(found[1], swaps, 0)),
            dependence(model, sums[0], 1),
            climbed,
        ]

    expected = results(AutoModelForCausalLM.from_pretrained(adder))
    stock = on_gpus(AutoModelForCausalLM.from_pretrained(adder), 2)
    with Pretend():
        found = results(stock)
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_frame_equal(ours, theirs, atol=1e-3, obj=f"Result {number}")


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
@pytest.mark.filterwarnings("ignore")
def test_the_gpu_benchmark_runs_on_a_small_shape(capsys):
    gpu.main(["--shape", "small", "--device", "cpu", "--only", "parity", "forecast", "--preset", "quick"])
    assert "the quick preset would take" in capsys.readouterr().out
    stock = on_gpus(gpu.random_model(gpu.config_of("small"), "cpu"))
    work = [name for name in gpu.WORK if name != "forecast"]
    with Pretend():
        gpu.run(stock, work)
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()] == work
