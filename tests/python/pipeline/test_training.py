"""plait.torch.Pipeline gives the losses and gradients of one process."""

# ruff: noqa: E402

import itertools
import weakref
from collections import UserDict
from types import MappingProxyType

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.functional import cross_entropy, mse_loss

from plait.pipeline import Graph, Runner
from plait.torch import Pipeline, split_sequential
from plait.torch._pipeline.split import best_cuts

from .models import (
    WIDTH,
    Function,
    assert_close,
    assert_same_gradients,
    batch,
    linear,
    on_ranks,
    perceptron,
    unsplit,
    with_reference,
)


def expect(reference, inputs, targets, loss_fn=mse_loss):
    loss = loss_fn(unsplit(reference, inputs), targets)
    loss.backward()
    return loss.detach()


def own_stages(schedule, world, count):
    if schedule == "zero-bubble-v":
        return [world.rank, count - 1 - world.rank]
    return list(range(world.rank, count, world.size))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_schedule_equals_one_process(size):
    schedules = [("gpipe", 1), ("gpipe", 2), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3)]
    schedules += [("zero-bubble", 1), ("zero-bubble-v", 2)]

    @on_ranks(size)
    def _(world):
        for (schedule, chunks), recompute in itertools.product(schedules, (False, True)):
            stages, reference = with_reference(perceptron(size * chunks))
            own = own_stages(schedule, world, len(stages))
            is_last = len(stages) - 1 in own
            stages, expected = (nn.ModuleList(each[i] for i in own) for each in (stages, reference))
            pipe = Pipeline(stages, 1, mse_loss, schedule, recompute=recompute)
            assert pipe.stages == dict(zip(own, stages, strict=True))
            assert list(map(id, pipe.parameters())) == list(map(id, stages.parameters()))
            # The gradients accumulate over these steps.
            for rows, pipe.microbatches in [(12, 4), (8, 3), (3, 8), (13, 13), (5, 1)]:
                inputs, targets = batch(rows)
                loss = pipe.step(
                    inputs if world.rank == 0 else "anything",
                    targets if is_last else None,
                )
                assert_close(loss, expect(reference, inputs, targets))
                assert_same_gradients(stages, expected)

            pipe.microbatches = 2
            assert_close(pipe.evaluate(inputs, targets), loss)
            outputs = pipe.predict(inputs)
            if is_last:
                assert_close(torch.cat(outputs), unsplit(reference, inputs))
            else:
                assert outputs is None
            assert_same_gradients(stages, expected)
            pipe.close()


def masked_sum(output, targets):
    flat = targets.flatten()
    return cross_entropy(output.flatten(0, 1), flat, reduction="sum"), (flat != -100).sum()


def test_sequence_length_differs_among_microbatches():
    @on_ranks(3)
    def _(world):
        stages, reference = with_reference(perceptron(3))
        shapes = [(2, 7), (3, 1), (1, 300), (2, 4)]
        inputs = [torch.randn(*shape, WIDTH) for shape in shapes]
        targets = [torch.randint(WIDTH, shape) for shape in shapes]
        targets[0][:] = targets[2][0, 100:] = -100
        loss = Pipeline(stages[world.rank], loss_fn=masked_sum).step(inputs, targets)

        outputs = torch.cat([unsplit(reference, each).flatten(0, 1) for each in inputs])
        expected = cross_entropy(outputs, torch.cat([each.flatten() for each in targets]))
        expected.backward()
        assert_close(loss, expected)
        assert_same_gradients(stages[world.rank], reference[world.rank])


def test_a_batch_of_8_in_3_parts_is_3_3_and_2_weighted_by_size():
    @on_ranks(2)
    def _(world):
        stages, reference = with_reference(perceptron(2))
        seen = []
        stages[world.rank].register_forward_pre_hook(lambda _, x: seen.append(len(x[0])))
        pipe = Pipeline(stages[world.rank], microbatches=3, loss_fn=mse_loss)
        inputs, targets = batch(8)
        assert_close(pipe.step(inputs, targets), expect(reference, inputs, targets))
        assert seen == [3, 3, 2]
        uneven = list(inputs.split([1, 0, 7]))
        assert_close(pipe.step(uneven, targets), expect(reference, inputs, targets))
        assert_same_gradients(stages[world.rank], reference[world.rank])


def test_2_parts_or_8_and_two_steps_before_the_optimiser():
    @on_ranks(2)
    def _(world):
        for parts in (2, 8):
            stages, reference = with_reference(perceptron(2))
            pipe = Pipeline(stages[world.rank], microbatches=parts, loss_fn=mse_loss)
            optimizers = [torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (stages, reference)]
            for set_to_none in (False, True, True):
                for inputs, targets in (batch(16), batch(16)):
                    assert_close(pipe.step(inputs, targets), expect(reference, inputs, targets))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none)
            assert_close(stages[world.rank].state_dict(), reference[world.rank].state_dict())


def test_1_microbatch_on_8_stages_and_none_at_all():
    @on_ranks(8)
    def _(world):
        stages, reference = with_reference(perceptron(8))
        pipe = Pipeline(stages[world.rank], microbatches=1, loss_fn=mse_loss)
        assert pipe.step([], []).isnan()
        assert pipe.step(*batch(0)).isnan()
        assert_same_gradients(stages[world.rank], reference[world.rank])
        inputs, targets = batch(4)
        assert_close(pipe.step(inputs, targets), expect(reference, inputs, targets))
        assert_same_gradients(stages[world.rank], reference[world.rank])


@pytest.mark.parametrize(
    ("size", "schedule"),
    [(4, "1f1b"), (2, "interleaved"), (1, "gpipe"), (4, "zero-bubble"), (2, "zero-bubble-v")],
)
def test_stage_0_feeds_stage_2_directly_and_first_and_last_share_a_weight(size, schedule):
    @on_ranks(size)
    def _(world):
        shared = linear()
        stages, reference = with_reference(
            [
                Function(lambda s, x: (s.tied(x), x.sin() * s.tied.bias, x), tied=shared),
                Function(lambda s, x: (s.own(x).tanh(), x * 2), own=linear()),
                Function(lambda s, x, from_0: s.own(x) * from_0, own=linear()),
                Function(lambda s, x, from_1, from_0: s.tied(x - from_1) + from_0, tied=shared),
            ]
        )
        indices = own_stages(schedule, world, 4)
        own, theirs = (nn.ModuleList(each[i] for i in indices) for each in (stages, reference))
        holds = 0 in indices or 3 in indices
        if world.rank > 0:
            nn.init.zeros_(shared.weight)  # The first holder's value wins.
        pipe = Pipeline(
            own,
            3,
            mse_loss,
            schedule,
            skips=[(0, 2), (1, 3), (0, 3)],
            tied=dict(shared.named_parameters()) if holds else None,
        )
        for _ in range(2):
            inputs, targets = batch(7)
            x, to_2, to_3 = reference[0](inputs)
            x, from_1 = reference[1](x)
            expected = mse_loss(reference[3](reference[2](x, to_2), from_1, to_3), targets)
            expected.backward()
            assert_close(pipe.step(inputs, targets), expected)
            assert_close(pipe.evaluate(inputs, targets), expected)
        assert_same_gradients(own, theirs)

        for norm_type, limit in [(2, 0.5), (1, 0.4), (float("inf"), 0.001), (2, 100)]:
            norm = nn.utils.clip_grad_norm_(reference.parameters(), limit, norm_type)
            assert_close(pipe.clip_grad_norm_(limit, norm_type), norm)
            assert_same_gradients(own, theirs)


def test_nested_values_and_outputs_that_are_unused_or_need_no_gradient():
    def first(s, x, extras):
        hidden = s.used(x) * extras["scale"]
        nested = {"twice": [hidden, hidden.mT.contiguous().mT], "unused": s.unused(x), "name": "a"}
        return hidden, nested, extras["ids"], s.frozen(x.detach()), None, x.shape

    def second(s, hidden, nested, ids, frozen, nothing, shape):
        assert (nested["name"], nothing, ids.dtype) == ("a", None, torch.int64)
        assert shape.numel() == hidden.numel()
        assert not frozen.requires_grad
        total = hidden.relu_() + nested["twice"][1] + s.table(ids) + frozen
        return {"total": total, "half": total.bfloat16(), "dropped": s.unused(total)}

    @on_ranks(3)
    def _(world):
        frozen = linear().requires_grad_(False)
        stages, reference = with_reference(
            [
                Function(first, used=linear(), unused=linear(), frozen=frozen),
                Function(second, table=nn.Embedding(9, WIDTH), unused=linear()),
                Function(lambda _, named: named["total"] + 0 * named["half"].detach()),
            ]
        )
        x, targets = batch(6)
        ours, theirs = (x.clone().requires_grad_() for _ in range(2))
        extras = {"scale": 3, "ids": torch.randint(9, (6,))}
        pipe = Pipeline(stages[world.rank], 4, lambda *pair: (mse_loss(*pair, reduction="sum"), 2))
        expected = mse_loss(unsplit(reference, (theirs * 2, extras)), targets, reduction="sum") / 8
        expected.backward()
        assert_close(pipe.step((ours * 2, extras), targets), expected)
        assert_same_gradients(stages[world.rank], reference[world.rank])
        assert reference[0].unused.weight.grad is None
        if world.rank == 0:
            assert_close(ours.grad, theirs.grad)


def test_a_single_tensor_of_any_layout_and_type_arrives_as_it_was_sent():
    @on_ranks(2)
    def _(world):
        x = torch.randn(6, 300)
        values = [x.to(each) for each in (torch.float16, torch.bfloat16, torch.float32, torch.int8)]
        values += [x, x.T, x[::2, 1:], x[0].expand(3, 300), x[0, 0], x[:0], (x * 1j).conj().imag]
        values += [x.clone().requires_grad_(), nn.Parameter(x), AsyncCollectiveTensor(x)]
        graph = Graph()
        source = graph.source("source", lambda firing: values[firing.microbatch])
        graph.connect(source, graph.sink("sink", lambda _, value: value, rank=1))
        results = Runner(graph).step(len(values))
        if world.rank == 1:
            for received, sent in zip(results["sink"], values, strict=True):
                assert type(received) is torch.Tensor
                assert (received.dtype, received.requires_grad) == (sent.dtype, sent.requires_grad)
                assert torch.equal(received, sent)


def test_stages_without_parameters_or_gradients_and_that_work_in_place():
    @on_ranks(4)
    def _(world):
        head = nn.Sequential(nn.ReLU(inplace=True), linear())
        stages, reference = with_reference(
            [head, Function(lambda _, x: x.detach()), linear(), nn.Tanh()]
        )
        inputs, targets = batch(9)
        pipe = Pipeline(stages[world.rank], 3, mse_loss)
        assert_close(pipe.step(inputs, targets), expect(reference, inputs, targets))
        assert_same_gradients(stages[world.rank], reference[world.rank])
        assert head[1].weight.grad is None


def test_an_output_whose_rows_are_not_those_of_the_batch():
    @on_ranks(3)
    def _(world):
        folded = nn.Sequential(linear(), nn.Flatten(0, 1))
        unfolded = nn.Sequential(linear(), nn.Unflatten(0, (-1, 2)))
        stages, reference = with_reference([folded, unfolded, linear()])
        pipe = Pipeline(stages[world.rank], 3, mse_loss)
        for rows in (6, 7, 9):
            inputs, targets = batch(rows, 2)
            assert_close(pipe.step(inputs, targets), expect(reference, inputs, targets))
        assert_same_gradients(stages[world.rank], reference[world.rank])


class Saved:
    """Counts the tensors that autograd keeps for backward passes."""

    def __init__(self):
        self.alive = weakref.WeakSet()
        self.peak = 0

    def pack(self, tensor):
        box = Function(None)
        box.tensor = tensor.detach()
        self.alive.add(box)
        self.peak = max(self.peak, len(self.alive))
        return box

    def peak_in_step(self, pipe, microbatches):
        self.peak = 0
        pipe.microbatches = microbatches
        with torch.autograd.graph.saved_tensors_hooks(self.pack, lambda box: box.tensor):
            pipe.step(*batch(microbatches))
        assert not self.alive
        return self.peak


def test_peak_live_activations_do_not_grow_with_the_microbatches():
    @on_ranks(4)
    def peaks(world):
        def measure(stage, schedule, **options):
            pipe = Pipeline(stage, loss_fn=mse_loss, schedule=schedule, **options)
            one, *others = (Saved().peak_in_step(pipe, count) for count in (1, 8, 80))
            return [peak / one for peak in others], one

        deep = nn.Sequential(*perceptron(4))
        recomputed, kept = (measure(deep, "1f1b", recompute=flag)[1] for flag in (True, False))
        assert recomputed < kept or world.rank == 3
        chunks, one = measure(list(perceptron(2)), "interleaved")
        assert chunks[0] == chunks[1] <= 6, (chunks, one)
        return measure(deep, "1f1b")[0], measure(deep, "gpipe")[0]

    assert peaks == [([4 - stage] * 2, [8, 80]) for stage in range(4)]


def test_dropout_is_reproducible_and_survives_recomputation():
    @on_ranks(2)
    def _(world):
        def gradients(recompute):
            torch.manual_seed(1)
            stages = nn.ModuleList(nn.Sequential(linear(), nn.Dropout()) for _ in range(2))
            pipe = Pipeline(stages, 5, mse_loss, "interleaved", recompute=recompute)
            inputs, targets = batch(20)
            pipe.step(inputs, targets)
            assert pipe.evaluate(inputs, targets) == pipe.evaluate(inputs, targets)
            assert stages[0][1].training
            return [parameter.grad for parameter in stages.parameters()]

        torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def test_a_grid_of_2_replicas_of_2_stages_equals_one_process():
    def last(s, x):
        rare = s.rare(x) if x.shape[1] == 3 else 0  # Only one replica uses it.
        return (x + rare) @ s.table.weight.T

    @on_ranks(4)
    def _(world):
        replica, position = divmod(world.rank, 2)
        table = nn.Embedding(11, WIDTH)
        stages, reference = with_reference(
            [
                nn.Sequential(table, linear()),
                Function(last, table=table, rare=linear(), never=linear()),
            ]
        )
        tokens = [torch.randint(11, (5, 4)), torch.randint(11, (2, 3))]
        targets = [each.flip(1).masked_fill(each < 3, -100) for each in tokens]
        if replica == 1:
            for parameter in stages.parameters():
                nn.init.zeros_(parameter)  # The first replica's values win.
        pipe = Pipeline(stages[position], 3, masked_sum, replicas=2, tied={"table": table.weight})

        exchanges = pipe._groups.replicas.sequence_number
        for _ in range(2):
            outputs = torch.cat([unsplit(reference, each).flatten(0, 1) for each in tokens])
            expected = cross_entropy(outputs, torch.cat([each.flatten() for each in targets]))
            expected.backward()
            assert_close(pipe.step(tokens[replica], targets[replica]), expected)
        # In each step: the loss, which gradients exist, and the gradients.
        assert pipe._groups.replicas.sequence_number - exchanges == 2 * 3
        assert_same_gradients(stages[position], reference[position])
        assert_close(pipe.evaluate(tokens[replica], targets[replica]), expected)
        assert_close(pipe.clip_grad_norm_(1), nn.utils.clip_grad_norm_(reference.parameters(), 1))


def test_replicas_weigh_mean_losses_by_rows_and_keep_sparse_gradients():
    @on_ranks(3)
    def _(world):
        stages, reference = with_reference([nn.Embedding(7, WIDTH, sparse=True)])
        tokens, targets = torch.randint(7, (9,)), torch.randn(9, WIDTH)
        own = [slice(0, 7), slice(7, 7), slice(7, 9)][world.rank]
        pipe = Pipeline(stages[0], 2, mse_loss, replicas=3)
        for _ in range(2):
            assert_close(pipe.step(tokens[own], targets[own]), expect(reference, tokens, targets))
        assert stages[0].weight.grad.is_sparse
        assert_close(stages[0].weight.grad.to_dense(), reference[0].weight.grad.to_dense())


def test_replicas_end_each_step_with_the_first_ones_buffers():
    def forward(s, x):
        s.cache = torch.zeros(len(x))  # Its shape differs among the replicas.
        return s.norm(x)

    @on_ranks(2)
    def _(world):
        for has_cache in (False, True):
            norm, reference = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH)
            stage = Function(forward, norm=norm)
            if has_cache:
                stage.register_buffer("cache", torch.zeros(0))
            pipe = Pipeline(stage, 1, mse_loss, replicas=2)
            batches = [batch(4), batch(6)]
            pipe.step(*batches[world.rank])
            reference(batches[0][0])
            assert_close(norm.state_dict(), reference.state_dict())
            assert_close(pipe.predict(batches[1][0]), [reference.eval()(batches[1][0])])


def test_any_mapping_is_cut_like_a_dict():
    @on_ranks(2)
    def _(world):
        first = Function(lambda s, named: s.own(named["x"]) * named["more"]["y"], own=linear())
        stages, reference = with_reference([first, linear()])
        (x, y), (targets, _) = batch(7), batch(7)
        inputs = UserDict(x=x, more=MappingProxyType({"y": y}))
        pipe = Pipeline(stages[world.rank], 3, lambda out, named: mse_loss(out, named["to"]))
        assert_close(pipe.step(inputs, UserDict(to=targets)), expect(reference, inputs, targets))
        assert_same_gradients(stages[world.rank], reference[world.rank])


def test_all_copies_of_a_tied_weight_are_named_like_the_earliest():
    @on_ranks(2)
    def _(world):
        model = nn.Sequential(*(linear() for _ in range(4)))
        model[2].weight = model[1].weight  # Rank 1 has the earlier copy.
        own = own_stages("interleaved", world, 4)
        options = {"schedule": "interleaved", "tied": {"shared": model[1].weight}}

        pipe = Pipeline([model[index : index + 1] for index in own], **options)
        names, parameters = zip(*pipe.named_parameters(), strict=True)
        whole = {parameter: name for name, parameter in model.named_parameters()}
        assert list(names) == [whole[parameter] for parameter in pipe.parameters()]
        assert list(map(id, parameters)) == list(map(id, pipe.parameters()))

        pipe = Pipeline([model[index] for index in own], **options)  # Their names collide.
        names = {parameter: name for name, parameter in pipe.named_parameters()}
        assert names[model[1].weight] == "stage_1_of_4.weight"
        assert names[model[own[1]].bias] == f"stage_{own[1]}_of_4.bias"


def test_train_eval_and_zero_grad_act_on_the_stages():
    @on_ranks(2)
    def _(world):
        stage = nn.Sequential(linear(), nn.Dropout(0.5))
        pipe, (inputs, targets) = Pipeline(stage, 2, mse_loss), batch(6)
        without_dropout = pipe.evaluate(inputs, targets)
        assert_close(pipe.eval().step(inputs, targets), without_dropout)
        assert not pipe.train().step(inputs, targets).isclose(without_dropout)
        assert stage[0].weight.grad.any()
        pipe.zero_grad(set_to_none=False)
        assert not stage[0].weight.grad.any()
        pipe.zero_grad()
        assert stage[0].weight.grad is None


def test_best_cuts_match_an_exhaustive_search():
    generator = torch.Generator().manual_seed(0)
    for layers, parts in itertools.combinations_with_replacement(range(8, 0, -1), 2):
        costs = torch.randint(20, (layers,), generator=generator).tolist()

        def slowest(cuts, costs=costs):
            return max(sum(costs[a:b]) for a, b in itertools.pairwise(cuts))

        every = [[0, *each, layers] for each in itertools.combinations(range(1, layers), parts - 1)]
        assert best_cuts(costs, parts) in every
        assert slowest(best_cuts(costs, parts)) == min(map(slowest, every))


def test_split_sequential_measures_agrees_and_ties():
    @on_ranks(2)
    def _(world):
        from plait.torch._pipeline import split

        clock = [0]
        split.time = type("Clock", (), {"perf_counter": lambda: clock[0]})

        def costing(ticks):
            def forward(_, x):
                clock[0] += ticks if world.rank == 0 else 1
                return x

            return Function(forward)

        shared = linear()
        pair = Function(lambda _, x: (x, x.cos()))
        product = Function(lambda _, pair: pair[0] * pair[1])
        layers = [shared, costing(9), pair, costing(4), product, costing(5), shared]
        (model,), reference = with_reference([nn.Sequential(*layers, nn.BatchNorm1d(WIDTH).eval())])
        inputs, targets = batch(6)
        stages = split_sequential(model, 2, inputs[:3])
        assert len(stages[0]) in (2, 3)
        assert stages[0].state_dict().keys() | stages[1].state_dict() == model.state_dict().keys()
        assert_same_gradients(model, reference[0])

        loss = Pipeline(stages[world.rank], 2, mse_loss).step(inputs, targets)
        assert_close(loss, expect(reference, inputs, targets))
        assert_close(shared.weight.grad, reference[0][0].weight.grad)

        # A tuple between two layers of a Sequential stays one argument across a cut.
        pipe = Pipeline([model[:3], model[3:]][world.rank], 2, mse_loss)
        assert_close(pipe.evaluate(inputs, targets), loss)
