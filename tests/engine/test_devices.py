"""Everything on pretend GPUs: no operation mixes devices, and transfers do not grow with problems or layers."""

import random
import sys

import families
import gpu
import pandas as pd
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
from carrylens.addition.sums.digits import dependence
from carrylens.addition.variable_source import SumVariable
from carrylens.engine import devices, identify
from carrylens.engine.edits import tensors_of
from carrylens.engine.saved import SavedModel
from carrylens.methods.editing.edits import Text
from carrylens.methods.editing.patches import Patcher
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


@pytest.mark.parametrize(
    ("own", "folder", "limit", "used", "prefix", "unlimited"),
    [
        ("0::/job/step", "job", "max", "current", "", "max"),
        ("4:memory:/job/step", "memory/job", "limit_in_bytes", "usage_in_bytes", "total_", 2**62),
        ("0::/", "", "max", "current", "", "max"),
    ],
)
def test_the_limit_of_any_group_above_counts_and_its_cached_files_are_free(
    own, folder, limit, used, prefix, unlimited, tmp_path, monkeypatch
):
    monkeypatch.undo()
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    monkeypatch.setattr(devices, "_OWN_GROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(f"3:cpuset:/\n{own}\n")
    (group := tmp_path / folder).mkdir(parents=True, exist_ok=True)
    told = {limit: "1000\n", used: "700\n", "stat": f"anon 400\n{prefix}active_file 100\n{prefix}inactive_file 200\n"}
    for name, text in told.items():
        (group / f"memory.{name}").write_text(text)
    assert devices.free_bytes(torch.device("cpu")) == 600
    (group / f"memory.{limit}").write_text(f"{unlimited}\n")
    assert devices.free_bytes(torch.device("cpu")) > 2**20


def test_a_recording_counts_all_that_its_views_keep_alive():
    recordings, whole = devices.Recordings(), torch.zeros(1000)
    recordings.put("views", "kept", [whole[:1], whole[1:2]], room=3999)
    assert recordings.get("views") is None
    recordings.put("views", "kept", [whole[:1], whole[1:2]], room=4000)
    assert recordings.get("views") == "kept"


def long_pairs(count, length=50):
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdefgh", k=length)) for _ in range(2 * count)]
    return [(*texts[2 * at : 2 * at + 2], *rng.sample("xyz", 2)) for at in range(count)]


def swaps_of_many_pairs(model):
    swaps = carrylens.Interchanges(model, carrylens.read_task(long_pairs(60)), components=["L*RES", "L*H*"])
    return pd.concat(
        [swaps.test(["L2RES"]), swaps.test(["L1H0", "L3H1"]), swaps.test([swaps.fit("L2RES", 1, swaps, 1)])]
    )


def a_recording_under_edits_of_neurons(model):
    edits = [Edit.scale(f"L{number % 4}N{number}", 0.5) for number in range(100)]
    return pd.DataFrame(model.record([pair[0] for pair in long_pairs(24)], "L3RES", edits=edits)["L3RES"][:, 0])


def a_patch_of_a_task(model):
    return carrylens.patch(model, long_pairs(24), candidates=2).frame


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("work", [swaps_of_many_pairs, a_recording_under_edits_of_neurons, a_patch_of_a_task])
def test_work_stays_within_a_small_budget_and_gives_the_same_tables(work):
    def stock():
        return tiny.model(num_hidden_layers=4, hidden_size=64, intermediate_size=172, num_key_value_heads=4)

    expected = work(carrylens.open_model(stock(), tokenizer=tiny.tokenizer()))
    budget, weights = 8 * 2**20, on_gpus(stock())
    with Pretend() as device:
        model = carrylens.open_model(
            weights, tokenizer=tiny.tokenizer(), loading=carrylens.Loading(memory=budget / 2**30)
        )
        before = device.peak = device.held
        found = work(model)
    assert budget / 8 < device.peak - before < budget
    assert_frame_equal(found, expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_circuit_s_passes_leave_room_for_its_recordings():
    stock = tiny.model(num_hidden_layers=4, hidden_size=64, intermediate_size=172, num_key_value_heads=4)
    budget, weights = 16 * 2**20, on_gpus(stock)
    with Pretend() as device:
        loading = carrylens.Loading(memory=budget / 2**30)
        model = carrylens.open_model(weights, tokenizer=tiny.tokenizer(), loading=loading)
        before = device.peak = device.held
        carrylens.circuit(model, long_pairs(64, 12), steps=1, quiet=True)
    assert budget / 8 < device.peak - before < budget


def test_an_edit_of_one_neuron_takes_no_tensor_for_every_token_and_neuron(engine_for):
    engine = engine_for(tiny.model(intermediate_size=512))
    texts = [Text(tuple(range(3, 40)), number) for number in range(8)]
    edit = Edit.zero("L0N3", at=[[number, 30] for number in range(8)])
    (patch,) = Patcher(engine, [edit], texts).patches(texts)
    assert devices.bytes_held(tensors_of(patch).values()) < 4 * 2 * (512 + 8 * 37)


@pytest.mark.parametrize("factor", [0.01, 0.001])
def test_a_small_factor_is_right_in_bfloat16(factor):
    model = carrylens.open_model(tiny.model().bfloat16(), tokenizer=tiny.tokenizer())
    whole, scaled = (
        model.record("12+34=", "L1MLP", edits=edits)["L1MLP"] for edits in ([], Edit.scale("L1MLP", factor))
    )
    assert torch.allclose(scaled, factor * whole, rtol=0.01, atol=0)


def test_a_recorded_vector_can_be_added_in_a_function_on_a_gpu():
    with Pretend():
        model = carrylens.open_model(on_gpus(tiny.model()), tokenizer=tiny.tokenizer())
        vector = model.record("12+34=", "L1RES")["L1RES"].flatten()
        edits = Edit.apply("L1RES", lambda x: x + vector), Edit.add("L1RES", vector)
        applied, added = (model.record("56+7=", "L1MLP", edits=edit)["L1MLP"] for edit in edits)
    assert torch.allclose(applied, added, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("search", [lambda own: own.fit("L1RES", 1, own, 2), lambda own: own.choose("head", own, 2)])
def test_a_search_refuses_an_infinite_gradient(search):
    stock = tiny.model()
    model = carrylens.open_model(stock, tokenizer=tiny.tokenizer())
    swaps = carrylens.Interchanges(model, carrylens.read_task(long_pairs(4, 5)), components=["L1RES", "L*H*"])
    stock.model.norm.register_full_backward_hook(lambda _, slopes, __: (slopes[0] * torch.inf,))
    with pytest.raises(carrylens.CarrylensError, match="gradient is not finite"):
        search(swaps)


def test_a_subspace_hashes_the_weights_again_only_when_they_have_changed(monkeypatch):
    stock, hashed, hashes = tiny.model(), [], identify._hashes
    model = carrylens.open_model(stock, tokenizer=tiny.tokenizer())
    monkeypatch.setattr(identify, "_hashes", lambda own: hashed.append(1) or hashes(own))
    edit = Edit.zero(model.subspace("L1RES", torch.ones(1, stock.config.hidden_size)))
    for _ in range(3):
        model.record("12+34=", "L1MLP", edits=edit)
    assert len(hashed) == 1
    with torch.no_grad():
        stock.lm_head.weight[5, 3] += 1
    with pytest.raises(carrylens.CarrylensError, match="weights"):
        model.record("12+34=", "L1MLP", edits=edit)


@pytest.mark.parametrize("family", ["Llama", "Mistral 3"])
def test_a_twin_with_random_weights_leaves_the_user_s_generators_alone(family, monkeypatch):
    model = carrylens.open_model(families.model(family), tokenizer=tiny.tokenizer())
    monkeypatch.setattr(torch.cuda, "manual_seed_all", pytest.fail)
    state = torch.get_rng_state()
    own, twin, again = (
        each.record("12+34=", "L1MLP")["L1MLP"] for each in (model, *(model.with_random_weights(3) for _ in "ab"))
    )
    assert torch.equal(twin, again) and not torch.allclose(own, twin) and torch.equal(state, torch.get_rng_state())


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
    stock = on_gpus(gpu.random_model("small", "cpu"))
    work = [name for name in gpu.WORK if name not in ("forecast", "study")]
    with Pretend():
        gpu.run(stock, work)
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()] == work
