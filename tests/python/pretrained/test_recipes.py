"""What fine-tuning scripts do around the step gives the results of the unsplit model."""

import pytest

import plait
from ranks import on_ranks

torch = pytest.importorskip("torch")

from plait.torch import Pipeline  # noqa: E402


def test_parameter_groups_by_name_keep_a_tied_weight_equal(models, tmp_path):
    model = models.whole(models.save_tiny(tmp_path, tie_word_embeddings=True))
    batch, labels = models.make_batch()

    def update(owner):
        named = owner.named_parameters()
        groups = [{"params": [p], "lr": 0.5 if "embed" in name else 0.1} for name, p in named]
        torch.optim.SGD(groups).step()
        owner.zero_grad()

    model(**batch, labels=labels).loss.backward()
    update(model)

    @on_ranks(2)
    def _(_):
        for schedule in ("1f1b", "zero-bubble-v"):
            with Pipeline.from_pretrained(tmp_path, 2, schedule=schedule) as pipe:
                pipe.step(batch, labels)
                update(pipe)
                assert all(parameter.grad is None for parameter in pipe.parameters())
                for name, parameter in models.own_parameters(pipe).items():
                    torch.testing.assert_close(parameter, model.get_parameter(name))


def test_modes_checkpointing_and_packed_batches(models, tmp_path):
    model = models.whole(models.save_tiny(tmp_path))
    batch, labels = models.make_batch()
    ids = batch["input_ids"]
    collate = models.transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    packed = collate([{"input_ids": row[:3]} for row in ids.tolist()])
    shared = {"input_ids": ids, "labels": ids, "position_ids": 2 * torch.arange(9)[None]}

    @on_ranks(2)
    def _(world):
        pipe = Pipeline.from_pretrained(tmp_path, 2, attention_dropout=0.5)
        for inputs in (packed, shared):
            expected = model(**inputs, use_cache=False).loss.detach()
            torch.testing.assert_close(pipe.eval().step(inputs), expected)
            torch.testing.assert_close(pipe.train().evaluate(inputs, inputs["labels"]), expected)
            assert not pipe.step(inputs).isclose(expected), "dropout is off"

        pipe = Pipeline.from_pretrained(tmp_path, 2, schedule="zero-bubble")
        calls = []
        pipe.stages[world.rank].layers[-1].self_attn.register_forward_hook(
            lambda *_: calls.append(1)
        )
        pipe.gradient_checkpointing_enable()
        models.assert_same_step(pipe, model)
        assert len(calls) == 4
        pipe.gradient_checkpointing_disable()
        pipe.step(batch, labels)
        assert len(calls) == 6


def test_added_tokens_are_trained_and_saved(models, tmp_path):
    import peft

    old, size = models.VOCABULARY, models.VOCABULARY + 3
    ids = torch.arange(size - 8, size).view(2, 4)
    tied = models.save_tiny(tmp_path / "tied", tie_word_embeddings=True)
    biased = models.save_tiny(tmp_path / "biased", "phi")
    trained = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    cases = [(tied, None), (biased, None), (tied, {}), (tied, trained)]

    def resized(folder):
        model = models.whole(folder)
        model.resize_token_embeddings(size, mean_resizing=False)
        for weight in (model.model.embed_tokens.weight, *model.lm_head.parameters()):
            weight.data[old:] = weight.data[:old].mean(0)
        return model

    @on_ranks(2)
    def _(_):
        for number, (folder, lora) in enumerate(cases):
            saved, model = tmp_path / str(number), resized(folder)
            config = None if lora is None else peft.LoraConfig(r=2, **lora)
            pipe = Pipeline.from_pretrained(
                folder, peft_config=config, resize_token_embeddings=size
            )
            torch.testing.assert_close(pipe.step(ids, ids), model(ids, labels=ids).loss)
            torch.optim.SGD(pipe.parameters(), 0.1).step()
            pipe.save_pretrained(saved)
            if config is None:
                model = models.whole(saved)
            else:
                model.lm_head.weight.data[old:] = 0  # The adapter must bring these rows.
                model = peft.PeftModel.from_pretrained(model, saved)
                with pytest.raises(plait.ArgumentError, match=f"resize_token_embeddings={size}"):
                    Pipeline.from_pretrained(saved)
            again = Pipeline.from_pretrained(saved, resize_token_embeddings=size)
            for each in (pipe, again):
                torch.testing.assert_close(each.evaluate(ids, ids), model(ids, labels=ids).loss)
