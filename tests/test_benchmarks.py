import argparse
import functools
import json

import pytest
import torch
from torch.utils._pytree import tree_map

import torch_fillops as fo
from benchmarks import accuracy, cases, host, host_cases, model_cases, report, run, saving, turns

from .helpers import DEVICE

LIST = [{"shape": [9], "dtype": "int64", "value": -1, "region": "x[2:5]", "count": 2}]
NORM = dict(op="norm", eps=1e-5)
STEPS = {"scale": [1, 4, 1, 2], "shift": [1, 4, 1, 2], "residual": [1, 4, 3, 4]}
SMALL = {
    "fill_": ("fill", {"op": "fill_", "value": "-inf"}, 0, 192),
    "full": ("fill", {"op": "full", "value": 2}, 0, 192),
    "fill_many_": ("clear", {"op": "fill_many", "tensors": LIST}, 0, 48),
    "blocks": ("clear", {"op": "zero_blocks", "num_tensors": 2, "block_dim": 1, "num_ids": 3, "padded_to": 5}, 0, 288),
    "tails": ("clear", {"op": "fill_tails", "value": "-inf", "lengths": [1]}, 0, 144),
    "regions": ("scale", {"op": "zero_regions", "count": 5, "longest": 1, "huge": 20}, 0, 100),
    "planned regions": ("scale", {"op": "zero_regions", "count": 2, "longest": 1, "dim": 3, "on": "host"}, 0, 96),
    "zero_grad": ("clear", dict(op="zero_grad", of="module", layers=1, width=2, vocabulary=3, positions=4), 0, 368),
    "pad": ("pad", {"op": "pad", "pad": [1, 1, -1, 0], "mode": ["reflect", "replicate"]}, 128, 192),
    "norm_reshape": ("norm_reshape", {"op": "reshape", "groups": 2, "strided": True}, 192, 192),
    "pad backward": ("pad_backward", {"op": "pad", "pad": [1, 1, 0, 0], "mode": "circular"}, 288, 192),
    "prefix": (
        "pad",
        dict(op="pad", pad=[1, 0], mode="constant", prefix_frames=1, memory_format="channels_last"),
        256,
        320,
    ),
    "prefix backward": ("pad_backward", dict(op="pad", pad=[1, 0, 0, 0], mode="reflect", prefix_frames=1), 240, 192),
    "pad_packed": ("ragged", {"op": "packed_to_padded", "lengths": [3], "side": "left", "value": 2}, 144, 192),
    "unpad": ("ragged", {"op": "padded_to_packed", "lengths": [3], "side": "left"}, 144, 144),
    "pad_sequence": ("ragged", {"op": "pad_sequence", "shortest": 1, "side": "right"}, 192, 192),
    "group norm": ("norm", dict(NORM, norm="group", groups=2, per_frame=True, pad=[1, 0], mode="constant"), 384, 240),
    "channel norm": ("norm", dict(NORM, norm="channel_rms", act="silu", prefix_frames=1), 256, 256),
    "batch norm": ("norm", dict(NORM, norm="batch", training=False), 192, 192),
    "norm backward": ("norm_backward", dict(NORM, norm="batch", training=True, parameters=True), 768, 192),
    "steps": ("steps", dict(NORM, norm="group", into_half=True, steps=STEPS), 640, 192),
    "steps backward": (
        "steps_backward",
        dict(NORM, norm="instance", act="relu", steps=STEPS, parameters=True),
        1024,
        448,
    ),
    "epilogue": (
        "steps",
        dict(op="norm", norm="none", act="snake", steps={"input_bias": [1, 4], "act_arg": [4]}),
        224,
        192,
    ),
    "statistics": ("norm", dict(op="stats", norm="instance"), 192, 32),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_case_counts_its_traffic_and_catches_a_wrong_result(name):
    family, args, read, written = SMALL[name]
    case = cases.build(
        {"family": family, "shape": [1, 4, 3, 4], "dtype": "float32", "args": args}, torch.device(DEVICE)
    )
    assert (case.read_bytes, case.written_bytes) == (read, written)
    case.check(case.calls["ours"])
    with pytest.raises(AssertionError):
        case.check(lambda: None if case.in_place else tree_map(lambda result: result + 1, case.calls["ours"]()))


@pytest.mark.parametrize("wrong", range(6))
def test_a_backward_case_catches_any_one_wrong_gradient(wrong):
    family, args, *_ = SMALL["steps backward"]
    workload = {"family": family, "shape": [1, 4, 3, 4], "dtype": "float32", "args": args}
    case = cases.build(workload, torch.device(DEVICE))
    gradients = case.calls["ours"]()
    gradients[wrong].mul_(1.01)
    with pytest.raises(AssertionError):
        case.check(lambda: gradients)


def test_the_contenders_of_a_backward_case_can_take_turns():
    family, args, *_ = SMALL["norm backward"]
    workload = {"family": family, "shape": [2, 4, 3, 4], "dtype": "float32", "args": args}
    case = cases.build(workload, torch.device(DEVICE))
    for name in ("eager", "compiled", "ours") * 2:
        case.check(case.calls[name])


def test_filters_by_name_and_family(capsys):
    run.main(["--list", "--family", "pad", "norm_act_pad", "--name", "hunyuan_gn_silu", "stem_*"])
    listed = " ".join(capsys.readouterr().out.split())
    assert listed == "stem_reflect_bf16 pad hunyuan_gn_silu norm_act_pad"
    with pytest.raises(SystemExit):
        run.main(["--name", "nothing"])


def test_the_report_replaces_only_its_part_of_the_page(tmp_path):
    def row(name, ours, large=True):
        times = {"ours": ours, "eager": 400}
        return dict(name=name, family="fill", floor_us=100, large=large, device_us=times, wall_us=times, extra_bytes=0)

    results = {
        **{"card": "Card", "date": "2026-01-01", "versions": {"torch": "2", "triton": "3"}, "import_seconds": 0.1},
        **{"ceilings_tb_s": {"fill": 1, "copy": 1}, "cases": [row("a", 100), row("b", 400), row("c", 200, False)]},
    }
    results["cases"].append(row("d", 150) | dict(family="scale", written_bytes=3e6, extra_bytes=1200, new_plan_us=7))
    (tmp_path / "results.json").write_text(json.dumps(results))
    page = tmp_path / "page.md"
    page.write_text(f"before\n{report.marks('results')[0]}\nstale\n{report.marks('results')[1]}\nafter\n")
    report.main([str(tmp_path / "results.json"), "--page", str(page)])
    text = page.read_text("utf-8")
    assert (text[:7], text[-6:], "stale" in text) == ("before\n", "after\n", False)
    assert "| `fill` | 2 | 2.00 (4.00) | 4.00 (4.00) |  |" in text
    text = (tmp_path / "page-cases.md").read_text("utf-8")
    assert "| `c` | fill | 200.0 |  | 400.0 |  | 0.50 |" in text
    assert "| `d` | scale | 3.00 | 150.0 | 1.50 | 150.0 |  | 400.0 |  | 1,200 | 7 |" in text
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert "## Norms" not in text
    results["cases"].append(row("e", 120) | dict(family="norm", input_bytes=2000, extra_bytes=30))
    assert "| `e` | norm | 100 | 1.20 | 4.00 |  |  | 1.50% |" in report.tables(results).partition("## Norms")[2]


TRAINING = report.marks("training")
MODELS_SETUP = dict(card="Card", date="2026-01-01", versions={"torch": "2", "triton": "3"}, jobs=1)


def reported(folder, results, name="results"):
    """The folder's page, after these results have been written into it."""
    (folder / f"{name}.json").write_text(json.dumps(results))
    report.main([str(folder / f"{name}.json"), "--page", str(folder / "page.md")])
    return (folder / "page.md").read_text("utf-8")


def test_the_report_of_the_backend(tmp_path):
    row = dict(title="A", training=True, stock=dict(ms=90, error=0.2), inductor=dict(ms=40, peak_bytes=2**31))
    row |= dict(backend=dict(ms=20, first_call_s=31, peak_bytes=2**30, error=0.1), backend_dynamic=dict(ms=25))
    row["backend"]["busy_ms"], row["backend_dynamic"]["busy_ms"] = 18, 20
    text = reported(tmp_path, MODELS_SETUP | {"backend": {"a": row}})
    assert "| A, training | 90.0 |  | 40.0 | 20.0 | 2.00 | 80% | 90% |" in text
    assert "| A, training | 31 |  |  | 1.00 | 2.00 | 0.50 |" in text


def test_the_report_of_models(tmp_path):
    pair = {"stock": 2**31, "ours": 2**30}
    row = dict(title="A", shape=[1, 4], ms={"stock": 90, "ours": 30, "exact": 60}, peak_bytes=pair, error=pair)
    row |= dict(first_call_s={"ours": 9, "second_resolution": 0.1}, exact_is_exact=False, busy_ms=25, is_charted=True)
    text = reported(tmp_path, MODELS_SETUP | {"models": {"a": row}})
    assert "| A | 1x4 | 90.0 | 30.0 | 25.0 | 3.00 | 1.50 |  |" in text
    assert "| A | 9.0 | 0.10 |  |  | 1.00 | 2.00 | 0.50 | No |" in text
    assert (tmp_path / "models.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "page.md").write_text(f"{text}\n{TRAINING[0]}\n{TRAINING[1]}\n", "utf-8")
    results = MODELS_SETUP | {"training": True, "models": {"b": row | {"title": "B"}}}
    inference, _, training = reported(tmp_path, results).partition(TRAINING[0])
    assert inference.strip() == text.strip()
    assert "| B | 1x4 | 90.0 | 30.0 |" in training
    (tmp_path / "page.md").write_text(f"{text}<!-- other begin -->\n<!-- other end -->\n", "utf-8")
    inference, _, other = reported(tmp_path, results, "other").partition("<!-- other begin -->")
    assert (inference, "| B | 1x4 |" in other) == (text, True)


def test_the_report_of_strips(tmp_path):
    def contender(ms, gib, error):
        return dict(ms=ms, busy_ms=ms - 10, peak_bytes=gib * 2**30, error=error)

    row = dict(title="A", stock=contender(400, 8, 0.2), tiles=contender(500, 1, 3))
    row |= dict(optimize=contender(100, 4, 0.1), strips=contender(109, 2, 0.1))
    text = reported(tmp_path, MODELS_SETUP | {"strips": {"a": row, "b": dict(title="B", strips=row["strips"])}})
    assert "| A | 8.00 | 4.00 | 1.00 | 2.00 | 25% |\n| B |  |  |  | 2.00 |  |" in text
    assert "| A | 400 | 500 | 100 | 109 | 1.09 | 1.10 | 0.50 | 15.00 |" in text


def test_the_report_of_bands(tmp_path):
    row = dict(
        title="A",
        alone=dict(ms=100, busy_ms=68, peak_bytes=2**32),
        peak_bytes=2**30,
        activation_bytes=1e9,
        distance=0.01,
    )
    row["sent"] = {"borders": 9e6, "partials": 1e6, "keys and values": 5e6, "gathers": 3e6}
    row["bands"] = {4: dict(ms=36, busy_ms=30, sent=300e6, collectives=100)}
    text = reported(tmp_path, MODELS_SETUP | {"bands": {"a": row}})
    assert "| A | 4.00 | 1.00 | 25% | 1.00% | 5 | 3 | 0.010 |" in text
    assert "| A | 4 | 100 | 36 | 30 | 100 | 300 | 2.5 | 2.0 |" in text


def test_the_report_of_host_times(tmp_path):
    def run_of(function_us):
        wall_us = dict.fromkeys(host.DOORS, 20) | {"torch": 10, "torch module": 10, "torch training": 40}
        calls = [dict(name="a", wall_us=wall_us | {"function": function_us}), dict(name="b", wall_us=wall_us)]
        new_shapes = [dict(name="c", host_us=dict(median=50.2, mean=61))]
        setup = dict(card="Card", date="2026-01-01", versions={"torch": "2"})
        return dict(**setup, calls=calls, new_shapes=new_shapes, growth_bytes=dict(host=2**19, device=0))

    text = reported(tmp_path, {"host": {"3.6": run_of(5), "3.9": run_of(80)}})
    assert "| Fills, pads and norms | 1.00 (2.00) | 4.00 (8.00) |" in text
    assert "| a | 10.0 | 80.0 | 20.0 | 10.0 | 20.0 | 40.0 | 20.0 |" in text
    assert "| c | 50 (61) | 50 (61) |" in text
    assert "0.5 MiB" in text


def test_a_host_case_catches_a_wrong_result():
    case = next(case for case in host_cases.small_cases(DEVICE) if case.name == "pad, reflect")
    host.check(case)
    with pytest.raises(AssertionError, match="not close"):
        host.check(case._replace(calls=case.calls | {"operator": lambda: case.calls["torch"]() + 1}))


def test_an_update_keeps_only_results_of_the_same_setup(tmp_path, capsys):
    parser, path = argparse.ArgumentParser(), tmp_path / "new folder" / "results.json"
    saving.add_output_option(parser)
    saving.add_update_option(parser)
    afresh, update = (parser.parse_args(["--output", str(path), *flag]) for flag in ([], ["--update"]))
    assert saving.kept(parser, update, MODELS_SETUP) == {}
    saving.save(MODELS_SETUP | {"strips": {"a": 1}}, path)
    assert saving.kept(parser, afresh, MODELS_SETUP) == {}
    assert saving.kept(parser, update, MODELS_SETUP | {"date": "2026-02-02"})["strips"] == {"a": 1}
    for other in ({"card": "Other"}, {"versions": {"torch": "1"}}):
        with pytest.raises(SystemExit):
            saving.kept(parser, update, MODELS_SETUP | other)
        assert "leave out --update" in capsys.readouterr().err


def test_the_error_of_a_training_step_is_that_of_its_gradients():
    model, x = torch.nn.Linear(2, 1, bias=False), torch.tensor([3.0, 4.0])
    case = model_cases.ModelCase("", None, (2,), (2,), lambda model, x: model(x), loss=lambda y, x: y.sum())
    result, gradients = accuracy.outcome(case, model, x)
    assert (result.tolist(), gradients.tolist()) == (model(x).tolist(), [3, 4])
    assert accuracy.relative_error(gradients + torch.tensor([0, 1 / 3]), gradients) == 0.06667


def prepare_and_look(path, turn):
    path.touch()
    if path.name == "fails":
        raise ValueError(path.name)
    with turn:
        return sorted(other.name for other in path.parent.iterdir())


def test_a_turn_comes_after_all_of_its_batch_have_prepared_and_a_failure_skips_one_case(tmp_path, capsys):
    seen = []
    with pytest.raises(SystemExit, match="1 of 3 cases failed"):
        seen.extend(turns.in_turns(prepare_and_look, [tmp_path / name for name in ("a", "fails", "z")], 2))
    assert seen == [["a", "fails"], ["a", "fails", "z"]]
    assert "ValueError: fails" in capsys.readouterr().err


def sign_in_three_turns(path, turn):
    for number in "123":
        with turn, path.with_name("log").open("a") as log:
            log.write(number)
            if path.name == "fails":
                raise ValueError(path.name)


def test_all_have_had_a_turn_before_any_has_its_next_and_none_waits_for_one_that_failed(tmp_path):
    with pytest.raises(SystemExit, match="1 of 3 cases failed"):
        list(turns.in_turns(sign_in_three_turns, [tmp_path / name for name in ("a", "fails", "z")], 3, turns=3))
    assert (tmp_path / "log").read_text() == "1112233"


@pytest.mark.gpu
def test_a_run_saves_the_card_versions_and_times(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "import_seconds", functools.cache(run.import_seconds))
    run.main(["--name", "mrope*", "--no-compile", "--output", str(tmp_path / "results.json")])
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["card"], results["versions"]["torch_fillops"]) == (torch.cuda.get_device_name(), fo.__version__)
    assert [set(row["wall_us"]) for row in results["cases"]] == [{"ours", "operator", "eager"}]
    run.main(["--name", "logits_mask*", "--no-compile", "--update", "--output", str(tmp_path / "results.json")])
    added, kept = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert (added["name"], kept) == ("logits_mask_neg_inf", results["cases"][0])
