"""Loading and saving: what is refused, what a failure leaves behind, and the memory taken."""

import json
import resource
import signal
import sys
from functools import partial

import pytest

import plait
from blocking_calls import BlockingCall, check_blocking_call
from ranks import Job, Latch, die, on_ranks, run

torch = pytest.importorskip("torch")

from safetensors.torch import load_file, save_file  # noqa: E402

from plait.torch import Pipeline  # noqa: E402


def rewrite(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")
    return folder


def configured(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def assert_holds(models, folder, expected):
    torch.testing.assert_close(models.whole(folder).state_dict(), expected, rtol=0, atol=0)


def test_what_cannot_be_opened_is_refused_on_every_rank(models, tmp_path):
    import peft

    def tiny(name, *arguments, **settings):
        return models.save_tiny(tmp_path / name, *arguments, **settings)

    good, norm = tiny("good"), "model.norm.weight"
    cut_short = tiny("cut short") / "model.safetensors"
    cut_short.write_bytes(cut_short.read_bytes()[:-9])
    models.transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    max(tiny("sharded", "llama", "20KB").glob("*.safetensors")).unlink()
    marked = tiny("marked") / "config.json"
    marked.write_text(marked.read_text(), encoding="utf-8-sig")
    (tiny("cloned") / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    pissa = peft.LoraConfig(init_lora_weights="pissa_niter_4")
    cases = [
        (marked.parent, {}, "byte-order mark"),
        (tmp_path / "cloned", {}, "Git LFS pointer"),
        (good / "model.safetensors", {}, "give the checkpoint's folder"),
        ("absent/model", {}, "is no folder, and no config.json"),
        (good, {"peft_config": pissa}, "init_lora_weights='pissa_niter_4' is not supported"),
        (good, {"resize_token_embeddings": 0}, "resize_token_embeddings"),
        (tiny("gpt2", "gpt2"), {}, "GPT2Config has no base_model_pp_plan"),
        (tmp_path / "vit", {}, "not a causal language model"),
        (tiny("shallow", num_hidden_layers=1), {}, "1 layers, which is fewer than the 2 stages"),
        (configured(tiny("4"), quantization_config={"quant_method": "gptq"}), {}, "is quantised"),
        (configured(tiny("router"), output_router_logits=True), {}, "auxiliary loss"),
        (rewrite(tiny("gap"), lambda t: t.pop(norm).any() and t), {}, f"rank 1: .* lacks {norm}"),
        (rewrite(tiny("odd"), lambda t: t | {norm: torch.ones(3)}), {}, r"shape \(3,\).* \(32,\)"),
        (cut_short.parent, {}, "model.safetensors is damaged"),
        (tmp_path / "sharded", {}, "lacks its shard"),
        (tmp_path, {}, "holds no config.json"),
        (tmp_path / "absent", {}, "is no folder"),
        (good, {"cuts": [0]}, "a list of 1 rising layer numbers from 1 to 4"),
        (good, {"dtype": "int8"}, "floating-point"),
        (good, {"device_map": "auto"}, "device_map is no argument"),
        (good, {"peft_config": "lora"}, "only LoRA"),
        (good, {"stages_per_rank": 2}, "needs 1"),
    ]

    @on_ranks(2)
    def _(world):
        for folder, options, message in cases:
            with pytest.raises(plait.ArgumentError, match=message):
                Pipeline.from_pretrained(folder, **options)
        with pytest.raises(plait.MismatchError, match=r"cut at \[1\].* cut at \[2\]"):
            Pipeline.from_pretrained(good, cuts=[1 + world.rank])
        with pytest.raises(plait.MismatchError, match=r"70 tokens.* 71 tokens"):
            Pipeline.from_pretrained(good, resize_token_embeddings=70 + world.rank)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "peft", None)
            with pytest.raises(plait.ArgumentError, match="LoRA needs PEFT"):
                Pipeline.from_pretrained(good, peft_config="lora")
        assert Pipeline.from_pretrained(good).cuts == [2]
        assert Pipeline.from_pretrained(tiny(f"head {world.rank}", vocab_size=800)).cuts == [4]


def test_forward_code_that_a_cut_would_change_is_refused(models, tmp_path):
    from transformers.models.llama import modeling_llama as llama

    def reuse_embedding(self, input_ids, **_):
        hidden = first = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = layer(hidden + 0.1 * first)
        return llama.BaseModelOutputWithPast(self.norm(hidden))

    def add_to_loss(self, **arguments):
        output = usual(self, **arguments)
        output.loss = output.loss + 0.01 * output.logits.square().mean()
        return output

    def share_state(self, **arguments):
        return usual(self, **arguments, shared={})

    usual = llama.LlamaForCausalLM.forward
    models.save_tiny(tmp_path)

    @on_ranks(1)
    def _(_):
        for kind, forward, message in [
            (llama.LlamaModel, reuse_embedding, "layers.1 uses a value from model.embed_tokens"),
            (llama.LlamaForCausalLM, add_to_loss, "not the cross entropy"),
            (llama.LlamaForCausalLM, share_state, "share state through their argument shared"),
        ]:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(kind, "forward", forward)
                with pytest.raises(plait.ArgumentError, match=message):
                    Pipeline.from_pretrained(tmp_path)


def test_a_tied_weight_is_read_as_transformers_reads_it(models, tmp_path):
    folder = configured(models.save_tiny(tmp_path / "differing"), tie_word_embeddings=True)
    twice = models.save_tiny(tmp_path / "twice", tie_word_embeddings=True)
    rewrite(twice, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()})

    @on_ranks(2)
    def _(_):
        for each in (folder, twice):
            models.assert_same_step(Pipeline.from_pretrained(each), models.whole(each))


def test_saving_over_a_checkpoint_leaves_only_the_new_one(models, tmp_path):
    expected = models.whole(models.save_tiny(tmp_path)).state_dict()
    (tmp_path / "notes.txt").touch()

    def double(_):
        pipe = Pipeline.from_pretrained(tmp_path)
        for parameter in pipe.parameters():
            parameter.data *= 2
        pipe.save_pretrained(tmp_path)

    for size in (2, 2, 1):
        run(size, double)
        expected = {name: 2 * tensor for name, tensor in expected.items()}
        assert_holds(models, tmp_path, expected)
        assert len(list(tmp_path.iterdir())) == size + 4
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_failed_save_fails_everywhere_and_keeps_the_older_checkpoint(models, tmp_path):
    from plait.torch._pipeline.pretrained import saving

    folder = models.save_tiny(tmp_path / "model")
    run(2, lambda _: Pipeline.from_pretrained(folder).save_pretrained(folder))
    expected, files = models.whole(folder).state_dict(), set(folder.iterdir())

    def open_changed(**options):
        pipe = Pipeline.from_pretrained(folder, **options)
        for parameter in pipe.parameters():
            parameter.data += 1
        return pipe

    @on_ranks(4)
    def _(world):
        pipe = open_changed(replicas=2)
        with pytest.raises(plait.ArgumentError, match=r"rank 1: .* file system that they share"):
            pipe.save_pretrained(tmp_path / f"disk {world.rank}")
        if world.rank == 1:  # Like a full disk, this fails a write part of the way through.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(plait.Error, match=r"rank 1: .*too large"):
            pipe.save_pretrained(folder)
        assert pipe.step(*models.make_batch()).isfinite()

    assert set(folder.iterdir()) == files

    def die_in_save(victim, path_ends, world):
        pipe = open_changed()
        if world.rank == victim:
            saving.sync_to_disk = lambda path: path.name.endswith(path_ends) and die()
        with pytest.raises(plait.PeerError):
            pipe.save_pretrained(folder)

    for victim, path_ends in [(1, "1-0"), (0, "model")]:  # After its shard; after moving them all.
        with Job(2) as job:
            job.start(partial(die_in_save, victim, path_ends))
            job.wait(killed=[victim])
        assert_holds(models, folder, expected)
    run(2, lambda _: open_changed().save_pretrained(folder))
    assert len(set(folder.iterdir())) == len(files)


@pytest.mark.parametrize("call", ["from_pretrained", "generate", "save_pretrained"])
def test_a_blocking_call_is_bounded_and_visible(models, tmp_path, call):
    models.save_tiny(tmp_path, num_hidden_layers=2)

    def prepare(rank, timeout):
        world = plait.init().world
        action = partial(Pipeline.from_pretrained, tmp_path, timeout=timeout)
        if call != "from_pretrained":
            argument = models.make_prompts() if call == "generate" else tmp_path
            action = partial(getattr(action(), call), argument)
        world.barrier()
        world.timeout = timeout
        return action if rank == 0 else lambda: (action, Latch().wait())

    check_blocking_call(BlockingCall(prepare, timeout=0.05))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_peer_lost_amid_generation_breaks_the_pipeline(models, tmp_path, fault):
    models.save_tiny(tmp_path)
    expected = plait.PeerError if fault == signal.SIGKILL else plait.TimeoutError

    def body(world):
        pipe = Pipeline.from_pretrained(tmp_path, timeout=2 if fault == signal.SIGSTOP else None)
        if world.rank == 1:
            pipe.stages[1].register_forward_hook(lambda *_: signal.raise_signal(fault))
        for call in (pipe.generate, pipe.step):
            with pytest.raises(expected, match="rank 1"):
                call(models.make_prompts())
        return True

    with Job(2) as job:
        assert job.start(body)[0].result()


def test_a_rank_needs_little_more_memory_than_its_weights(models, tmp_path):
    from pretrained.memory import measure

    sizes = {"hidden_size": 512, "intermediate_size": 256, "vocab_size": 16384}
    settings = models.SIZES | sizes | {"num_local_experts": 16, "num_hidden_layers": 2}
    config = models.AutoConfig.for_model("mixtral", **settings, tie_word_embeddings=True)
    with torch.device("meta"):
        model = models.AutoModelForCausalLM.from_config(config)
    model.to_empty(device="cpu").tie_weights()
    model.save_pretrained(tmp_path / "in")
    del model

    def body(dtype, _):
        return measure(tmp_path / "in", tmp_path / "out", dtype, cuts=[1])

    for dtype in ("auto", "bfloat16"):
        for size, _, peak in run(2, partial(body, dtype)):
            assert 0.9 * size < peak < 1.3 * size


def test_transformers_and_peft_are_optional():
    @on_ranks(1)
    def _(_):
        assert not {"transformers", "peft"} & sys.modules.keys()
        sys.modules["transformers"] = None
        with pytest.raises(ModuleNotFoundError, match=r"pip install 'plait\[transformers\]'"):
            Pipeline.from_pretrained("model")


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
def test_stages_on_cuda_equal_the_whole_model(models, tmp_path):
    folder = models.save_tiny(tmp_path / "in", tie_word_embeddings=True)
    model = models.whole(folder)

    @on_ranks(2)
    def _(_):
        pipe = Pipeline.from_pretrained(folder, 2, device="cuda")
        assert all(parameter.is_cuda for parameter in pipe.parameters())
        models.assert_same_step(pipe, model)
        models.assert_same_tokens(pipe, model)
        models.assert_same_tokens(pipe, model, do_sample=True, top_k=1)
        pipe.save_pretrained(tmp_path / "out")

    assert_holds(models, tmp_path / "out", model.state_dict())
