"""A pretrained model in stages has the unsplit model's loss, gradients, tokens and checkpoint."""

import ast
import re

import pytest

import plait
from example_jobs import EXAMPLES, run_example
from plait.pipeline import NodeError
from ranks import on_ranks

torch = pytest.importorskip("torch")

from plait.torch import Pipeline  # noqa: E402
from pytorch import jobs  # noqa: E402

SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
TIED = {"tie_word_embeddings": True}
CASES = [
    ("llama", TIED, 3, {}),
    ("qwen2", {"use_sliding_window": True, **SLIDING}, 2, {"schedule": "interleaved"}),
    ("qwen3", TIED, 4, {"replicas": 2, "schedule": "gpipe", "recompute": True}),
    ("mistral", {"sliding_window": 4}, 3, {"schedule": "zero-bubble", "cuts": [1, 4]}),
    ("gemma2", {"final_logit_softcapping": 2.0, **SLIDING}, 2, {"schedule": "zero-bubble-v"}),
    ("gemma3_text", SLIDING, 4, {"attn_implementation": "eager", "cuts": [1, 2, 3]}),
    ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0}, 2, {}),
    ("mixtral", {"num_local_experts": 4}, 2, {}),  # Its keys are converted.
]


def for_each_case(cases, check):
    """Calls `check(number, case, group)` on as many ranks as the case's last but one item says.

    They share one job, because starting a rank costs more than a case.
    """

    @on_ranks(4)
    def _(world):
        for number, case in enumerate(cases):
            if world.rank < (size := case[-2]):
                print("case", case)
                check(number, case, world.subgroup(range(size), name=f"case {number}"))


def test_stages_equal_the_whole_model(models, tmp_path):
    wholes = []
    for kind, settings, _, options in CASES:
        folder = models.save_tiny(tmp_path / kind, kind, "20KB", **settings)
        wholes.append(models.whole(folder, attn_implementation=options.get("attn_implementation")))

    def check(number, case, group):
        kind, _, _, options = case
        replicas = options.get("replicas", 1)
        rows = [slice(2), slice(2, 6)][group.rank // 2] if replicas > 1 else slice(None)
        with Pipeline.from_pretrained(tmp_path / kind, 4, group=group, **options) as pipe:
            models.assert_same_step(pipe, wholes[number], rows)
            models.assert_same_tokens(pipe, wholes[number])
            pipe.save_pretrained(tmp_path / kind / "out")
        held = torch.tensor([sum(".layers." in name for name in models.own_parameters(pipe))])
        group.all_reduce(held)
        assert held == replicas * len(list(wholes[number].model.layers.parameters()))

    for_each_case(CASES, check)
    for (kind, *_), model in zip(CASES, wholes, strict=True):
        saved = tmp_path / kind / "out"
        torch.testing.assert_close(models.whole(saved).state_dict(), model.state_dict())
        assert models.stored_keys(saved) == models.stored_keys(tmp_path / kind)


def test_batches_come_in_many_forms_and_bad_ones_fail_everywhere(models, tmp_path):
    model = models.whole(models.save_tiny(tmp_path, attention_dropout=0.5))
    batch, labels = models.make_batch()
    ids = batch["input_ids"]

    @on_ranks(2)
    def _(world):
        pipe = Pipeline.from_pretrained(tmp_path, 2)
        for inputs, targets, message in [
            (batch, None, "pass labels"),
            (batch, labels[:, 1:], "shape of input_ids"),
            (ids.float(), labels, "integer tensor"),
            (batch | {"pixel_values": ids}, labels, "holds 'pixel_values'"),
        ]:
            with pytest.raises(NodeError, match=message):
                pipe.step(inputs, targets)
        packed = {"input_ids": ids, "position_ids": torch.arange(9).remainder(5).expand(6, 9)}
        for inputs in (batch, packed):
            expected = model(**inputs, labels=labels, use_cache=False).loss.detach()
            encoding = models.transformers.BatchEncoding(inputs | {"labels": labels})
            torch.testing.assert_close(pipe.evaluate(None if world.rank else encoding), expected)
        assert pipe.step(batch, labels) != pipe.step(batch, labels), "dropout is off"
        logits = pipe.predict(ids)
        if world.rank == 1:
            torch.testing.assert_close(torch.cat(logits), model(ids).logits)


def test_generation_follows_its_options(models, tmp_path):
    model = models.whole(models.save_tiny(tmp_path))
    prompts = models.make_prompts()
    plain = model.generate(**prompts, max_new_tokens=6)
    model.generation_config.update(eos_token_id=plain[[0, 1, 2], [6, 5, 7]].tolist())
    model.generation_config.save_pretrained(tmp_path)

    @on_ranks(2)
    def samples(world):
        pipe = Pipeline.from_pretrained(tmp_path, 6)
        for options, message in [
            ({"num_beams": 2}, "beam search is not supported"),
            ({"max_new_tokenz": 2}, "max_new_tokenz is not supported"),
            ({"max_new_tokens": 2 + world.rank}, "different values for max_new_tokens"),
            ({"attention_mask": prompts["attention_mask"].flip(1)}, "padded on the left"),
        ]:
            with pytest.raises(plait.ArgumentError, match=message):
                pipe.generate(prompts, **options)
        with pytest.raises(NodeError, match="IndexError"):
            pipe.generate(prompts["input_ids"] + models.VOCABULARY)

        lengths = []
        layer = pipe.stages[world.rank].layers[0]
        with layer.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
            assert models.assert_same_tokens(pipe, model)[1, 6:].eq(0).all()
        assert lengths.count(5) == 6
        assert set(lengths) == {5, 1}, "there is no cache"
        assert lengths[1] == 5, "only one prompt is in flight"
        pipe.microbatches = 2
        models.assert_same_tokens(pipe, model, no_repeat_ngram_size=1, min_new_tokens=3)
        models.assert_same_tokens(pipe, model, use_cache=False, max_new_tokens=2)
        models.assert_same_tokens(pipe, model, do_sample=True, top_k=1, num_return_sequences=2)
        ragged = [prompts["input_ids"][:1, :length] for length in (2, 4)]
        for tokens, ids in zip(pipe.generate(ragged, max_length=6), ragged, strict=True):
            assert tokens.equal(model.generate(ids, max_length=6))

        def sample(seed):
            torch.manual_seed(seed + 10 * world.rank)
            return pipe.generate(**prompts, do_sample=True, max_new_tokens=3).tolist()

        return [sample(seed) for seed in (0, 0, 1)]

    assert samples[0] == samples[1]
    assert samples[0][0] == samples[0][1] != samples[0][2]


LORA_CASES = [
    ({"target_modules": "all-linear"}, 4, {"replicas": 2}),
    ({"layers_to_transform": [3], "modules_to_save": ["lm_head"]}, 3, {}),  # Two frozen stages.
    ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, 2, {}),
    ({"target_modules": ["embed_tokens", "v_proj"]}, 2, {"schedule": "zero-bubble-v"}),
]


def test_lora_trains_and_saves_an_ordinary_adapter(models, tmp_path):
    import peft

    base = models.save_tiny(tmp_path / "base", **TIED)

    def check(number, case, group):
        settings, _, options = case
        saved, config = tmp_path / str(number), peft.LoraConfig(r=2, **settings)
        torch.manual_seed(group.rank)
        with Pipeline.from_pretrained(base, peft_config=config, group=group, **options) as pipe:
            first = pipe.step(*models.make_batch())
            torch.optim.SGD(pipe.parameters(), 0.1).step()
            assert pipe.evaluate(*models.make_batch()) < first
            pipe.save_pretrained(saved)
            model = peft.PeftModel.from_pretrained(models.whole(base), saved, is_trainable=True)
            models.assert_same_step(pipe, model.get_base_model())
            models.assert_same_tokens(pipe, model, max_new_tokens=2)
        with Pipeline.from_pretrained(saved, group=group) as pipe:
            models.assert_same_step(pipe, model.get_base_model())
        files = sorted(path.name for path in saved.iterdir())
        assert files == ["adapter_config.json", "adapter_model.safetensors"]

    for_each_case(LORA_CASES, check)


def test_sharded_stages_train_and_save(models, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    folder = models.save_tiny(tmp_path / "in", **TIED)
    model = models.whole(folder)

    def body():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stages", "peers"))
        peers, group = mesh["peers"], mesh.get_group("stages")

        def shard(stage):
            for layer in (*stage.layers, stage):
                fully_shard(layer, mesh=peers)

        def split(stage):
            plan = dict.fromkeys(["gate_proj", "up_proj"], parallel.ColwiseParallel())
            plan["down_proj"] = parallel.RowwiseParallel()
            for layer in stage.layers:
                parallel.parallelize_module(layer.mlp, peers, plan)

        own_rows = [slice(2), slice(2, 6)][peers.get_local_rank()]
        for how, schedule, rows in [(shard, "zero-bubble-v", own_rows), (split, "1f1b", slice(6))]:
            options = {"schedule": schedule, "group": group, "parallelize": how}
            with Pipeline.from_pretrained(folder, 2, **options) as pipe:
                models.assert_same_step(pipe, model, rows)
                with pytest.raises(plait.ArgumentError, match="sharded stages cannot generate"):
                    pipe.generate(models.make_prompts())
                pipe.save_pretrained(tmp_path / how.__name__)

    jobs.run(4, body, "gloo")
    for name in ("shard", "split"):
        torch.testing.assert_close(models.whole(tmp_path / name).state_dict(), model.state_dict())


def test_the_example_learns_and_its_checkpoint_gives_the_same_text(models, tmp_path):
    tokenizer = models.transformers.ByT5Tokenizer()
    tokenizer.save_pretrained(models.save_tiny(tmp_path / "in", vocab_size=len(tokenizer)))
    output = run_example("pipeline_finetune.py", 2, tmp_path / "in", tmp_path / "out")[0]
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first
    prompt = tokenizer("Q: Who keeps the lamp?\nA:", return_tensors="pt")
    tokens = models.whole(tmp_path / "out").generate(**prompt, max_new_tokens=12)
    assert ast.literal_eval(output.splitlines()[-1]) == tokenizer.decode(tokens[0])
    assert len((EXAMPLES / "pipeline_finetune.py").read_text().splitlines()) < 30
