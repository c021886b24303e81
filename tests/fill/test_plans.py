"""What a plan does beyond the functions. ``test_fill_blocks`` runs its cases through ``BlockPlan`` too."""

import copy
import functools
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import torch_fillops as fo

from ..helpers import DEVICE, ONE_OF_EACH_WIDTH, View, randn, recorded_launches, runs, shapes, tensor, views
from .reference import FORMS, Target, dims, given_as, limit_of, regions

any_view = views(shapes(max_rank=3), overlap=True)


def add_drawn(plan, target, data):
    value, form = data.draw(st.sampled_from([0, 1, 77])), data.draw(st.sampled_from([None, *FORMS]))
    given_value = tensor(value) if data.draw(st.booleans()) else value
    if form is None:
        plan.add(target.x, given_value)
        target.expect(target.view.elements(), value)
    else:
        dim = data.draw(st.none() | dims(target.view))
        pairs = data.draw(regions(form, limit_of(target.view, dim)))
        plan.add(target.x, given_value, regions=given_as(form, pairs, True), dim=dim)
        target.expect_regions(pairs, value, dim)


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


def plan_of(*tensors):
    plan = fo.FillPlan()
    for x in tensors:
        plan.add(x)
    return plan


RUNNERS = {
    "FillPlan": lambda *tensors: plan_of(*tensors).run,
    "BlockPlan": lambda *tensors: functools.partial(fo.BlockPlan(tensors).run, tensor([0, 1, 2, 3])),
}
both_plans = pytest.mark.parametrize("runner_of", RUNNERS.values(), ids=RUNNERS)


@given(st.lists(st.tuples(any_view, st.sampled_from(ONE_OF_EACH_WIDTH)), max_size=4), st.data())
def test_a_mixed_plan_is_one_launch(listed, data):
    plan, targets = fo.FillPlan(), [Target.of(*entry) for entry in listed]
    for target in targets:
        add_drawn(plan, target, data)
    with recorded_launches() as seen:
        plan.run()
    for target in targets:
        target.check()
    assert [launch.kernel.__name__ for launch in seen] in ([], ["fill_table_kernel"])


@given(st.lists(any_view, min_size=1, max_size=2), st.data())
def test_overlapping_entries_act_as_a_loop(listed, data):
    plan, whole = fo.FillPlan(), Target.of(View((max(view.storage_size for view in listed),), (1,), 0), torch.int16)
    for view in listed * 2:
        elements = Target(view, whole.storage, whole.expected)
        add_drawn(plan, elements, data)
    plan.run()
    whole.check()


def test_only_regions_that_meet_take_a_further_launch():
    x, plan = ones(8), fo.FillPlan()
    plan.add(x, 2, regions=[(0, 2), (4, 5)])
    plan.add(x, 3, regions=[(2, 4), (5, 6)])
    plan.add(x[6:], 4)
    with runs("fill_table_kernel"):
        plan.run()
    assert x.tolist() == [2, 2, 3, 3, 2, 3, 4, 4]
    plan.add(x, 5, regions=[(1, 2)])
    with runs("fill_table_kernel", "fill_table_kernel"):
        plan.run()
    assert x.tolist() == [2, 5, 3, 3, 2, 3, 4, 4]


@pytest.mark.parametrize("form", ["numpy", "int32"])
def test_many_regions_beside_whole_tensors(form):
    target, other, plan = Target.of(View((50000,), (1,), 1), torch.float32), ones(9), fo.FillPlan()
    pairs = [(3 * i, 3 * i + 2) for i in range(4200)] + [(20000, 49999)]
    plan.add(other)
    plan.add(target.x, 3, regions=given_as(form, pairs, True))
    with runs(*["fill_weigh_regions_kernel"] * (form == "int32"), "fill_table_kernel"):
        plan.run()
    target.expect_regions(pairs, 3, None)
    target.check()
    assert not other.any()


def test_device_values_and_regions_are_read_at_every_run_and_host_ones_once():
    x, y, z = ones(4), tensor([1, 1]), ones(3)
    value, pairs, on_host, plan = tensor(2.5), tensor([[0, 1]]), np.array([[0, 1]]), fo.FillPlan()
    plan.add(x, value, regions=pairs)
    plan.add(y, value)
    plan.add(z, regions=on_host)
    plan.run()
    assert (x.tolist(), y.tolist()) == ([2.5, 1, 1, 1], [2, 2])
    value.fill_(7), pairs.add_(2), on_host.__iadd__(2)
    plan.run(check=False)
    assert (x.tolist(), y.tolist(), z.tolist()) == ([2.5, 1, 7, 1], [7, 7], [0, 1, 1])


def test_values_and_regions_that_the_plan_overwrites_are_read_first():
    x, value, pairs, plan = ones(9000), tensor(5.0), tensor([[1, 8999]]), fo.FillPlan()
    plan.add(value)
    plan.add(pairs)
    plan.add(x, value, regions=pairs)
    plan.run()
    assert (x.tolist(), value.item(), pairs.tolist()) == ([1] + [5] * 8998 + [1], 0, [[0, 0]])


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_conjugated_and_quantized_tensors_convert_a_device_value():
    z, q = (
        torch.zeros(2, dtype=torch.complex64, device=DEVICE),
        torch.quantize_per_tensor(ones(2), 0.5, 10, torch.quint8),
    )
    plan = fo.FillPlan()
    plan.add(z.conj(), tensor(1 + 2j))
    plan.add(q, tensor(3.0), regions=[(0, 1)])
    plan.run()
    assert (z.tolist(), q.int_repr().tolist()) == ([1 - 2j] * 2, [16, 12])


@both_plans
def test_a_plan_follows_a_tensor_that_moves_or_changes_shape(runner_of):
    x, other = ones(4), ones(4)
    run = runner_of(other, x)
    run()
    old = x.detach().fill_(1)
    x.set_(ones(4))
    run()
    assert (old.tolist(), x.tolist()) == ([1] * 4, [0] * 4)
    whole = x.detach().fill_(1)
    x.resize_(2)
    run()
    assert whole.tolist() == [0, 0, 1, 1]


@both_plans
def test_freed_or_shrunk_storage_raises_until_it_is_back(runner_of):
    x, other = ones(4), ones(4)
    run = runner_of(other, x)
    run()
    other.fill_(1)
    for size in (0, 8):  # The second may be given the address that the first gave up.
        x.untyped_storage().resize_(size)
        with pytest.raises(RuntimeError, match="needs 16 bytes of storage"):
            run()
    with pytest.raises(RuntimeError, match="needs 16 bytes of storage"):
        run(check=False)
    assert other.tolist() == [1] * 4
    x.untyped_storage().resize_(16)
    x.fill_(1)
    run()
    assert x.tolist() == other.tolist() == [0] * 4


def test_values_and_regions_that_move_are_followed_too():
    x, value, pairs, plan = ones(3), tensor([2.0]), tensor([[0, 1]]), fo.FillPlan()
    plan.add(x, value, regions=pairs)
    plan.run()
    value.set_(tensor([3.0])), pairs.set_(tensor([[1, 2], [2, 3]]))
    plan.run()
    assert x.tolist() == [2, 3, 3]
    pairs.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        plan.run()


def test_host_regions_are_checked_again_after_a_tensor_shrinks():
    x, plan = ones(4), fo.FillPlan()
    plan.add(x, regions=[(1, 4)])
    x.resize_(2)
    with pytest.raises(IndexError, match="between 0 and 2"):
        plan.run()


@both_plans
def test_a_plan_keeps_its_tensors_alive_and_no_longer(runner_of):
    x = ones(4)
    run, alive = runner_of(x), weakref.ref(x)
    del x
    run(check=False)
    assert alive().tolist() == [0] * 4
    del run
    gc.collect()
    assert alive() is None


@pytest.mark.kernels
@both_plans
def test_the_table_is_built_once(runner_of, monkeypatch):
    x = ones(4)
    run = runner_of(x, x)
    run()
    monkeypatch.setattr("torch_fillops._fill.plans.Tables", lambda *args, **options: pytest.fail("rebuilt"))
    x.fill_(1)
    with runs("fill_table_kernel"), torch.no_grad():
        run()
    assert x.tolist() == [0] * 4


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_of_a_plan_writes_to_its_own_tensors(duplicate):
    x = ones(2)
    plan = plan_of(x)
    plan.run()
    x.fill_(1)
    y, other = duplicate((x, plan))
    other.run(check=False)
    assert (x.tolist(), y.tolist()) == ([1, 1], [0, 0])


@both_plans
@pytest.mark.parametrize("check", [True, False])
def test_gradients_and_inference_tensors_are_refused_at_every_run(runner_of, check):
    with torch.inference_mode():
        frozen = ones(4)
    for x, allowed, message in [
        (torch.nn.Parameter(ones(4)), torch.no_grad, "must not require grad"),
        (frozen, torch.inference_mode, "inference tensor"),
    ]:
        run = runner_of(x)
        with allowed():
            run()
            assert x.tolist() == [0] * 4
            x.fill_(1)
        with pytest.raises(RuntimeError, match=message):
            run(check=check)
        assert x.tolist() == [1] * 4


def test_a_bad_entry_is_refused_and_leaves_the_plan_as_it_was():
    x = ones(3)
    plan = plan_of(x[:1])
    for arguments, options, error in [
        ((x, 1j), {}, RuntimeError),
        ((x, randn(2)), {}, RuntimeError),
        ((x,), {"regions": [(0, 4)]}, IndexError),
        ((x,), {"regions": [(0, 1)], "dim": 1}, IndexError),
        (([x],), {}, TypeError),
        ((x.to_sparse(),), {}, TypeError),
        ((TwoTensor(x, x),), {}, TypeError),
    ]:
        with pytest.raises(error):
            plan.add(*arguments, **options)
    plan.run()
    assert x.tolist() == [0, 1, 1]


@pytest.mark.kernels
def test_ids_with_no_storage_and_a_mix_with_meta_tensors_are_refused():
    x = ones(2)
    with pytest.raises((TypeError, RuntimeError), match="storage"):
        fo.BlockPlan(x).run(TwoTensor(tensor([0]), tensor([0])))
    with pytest.raises(ValueError, match="meta"):
        plan_of(x, x.to("meta")).run()
    assert x.all()


@both_plans
def test_plans_with_no_data_launch_nothing(runner_of):
    with runs():
        runner_of()()
        runner_of(ones(0))()
        with FakeTensorMode():
            runner_of(torch.empty(4, device=DEVICE))()
        plan_of(torch.empty(4, device="meta")).run()
        fo.BlockPlan([torch.empty(4, device="meta")]).run([1])


@pytest.mark.usefixtures("fresh_compiler")
@both_plans
def test_a_compiled_caller_runs_a_plan_eagerly(runner_of):
    x = ones(4)
    run = runner_of(x)

    @torch.compile(backend="aot_eager")
    def function():
        before = x + 1
        run()
        return before, x + 1

    for _ in range(2):
        x.fill_(1)
        with runs("fill_table_kernel"):
            assert [y.tolist() for y in function()] == [[2] * 4, [1] * 4]
