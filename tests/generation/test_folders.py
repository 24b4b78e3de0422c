"""Checkpoints, saved models and the command."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tilegate as tg
from tests.generation.models import (
    TIGHT,
    compiled,
    greedy,
    logits_of,
    model_of,
    prompts_of,
    tokenizer_of_bytes,
)
from tilegate.generation import saved
from tilegate.runtime.queues import Queue
from tilegate.tools.cli import main

(PROMPT,) = prompts_of(11)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """In shards, with a tensor for each expert under Mixtral's own names."""
    folder = tmp_path_factory.mktemp("checkpoint")
    model_of("mixtral").save_pretrained(folder, max_shard_size="100KB")
    tokenizer_of_bytes().save_pretrained(folder)
    assert "experts.0.w1" in (folder / "model.safetensors.index.json").read_text()
    return folder


@pytest.fixture(scope="module")
def lm(checkpoint):
    return tg.LanguageModel(checkpoint, "cpu", **TIGHT)


@pytest.fixture
def altered(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "altered")


def test_a_checkpoint_gives_what_its_model_does(lm):
    np.testing.assert_array_equal(lm.logits(PROMPT), compiled("mixtral").logits(PROMPT))
    assert lm.generate("Once", 5) == lm.tokenizer.decode(
        greedy(model_of("mixtral"), lm.tokenizer("Once").input_ids, 5)
    )


def test_tied_weights_are_stored_once_and_ids_need_no_tokenizer(tmp_path):
    model_of("gpt2").save_pretrained(tmp_path)
    lm = tg.LanguageModel(str(tmp_path), "cpu", **TIGHT)
    np.testing.assert_allclose(lm.logits(PROMPT), logits_of(model_of("gpt2"), PROMPT), atol=1e-4)
    with pytest.raises(tg.InputError, match="tokenizer"):
        lm.generate("text")
    lm.save(tmp_path / "saved")
    assert tg.LanguageModel(tmp_path / "saved").generate(PROMPT, 4) == lm.generate(PROMPT, 4)


def test_stop_ids_come_from_the_generation_config(lm, altered):
    whole = lm.generate(PROMPT, 8)
    (altered / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, whole[2]]}))
    stopping = tg.LanguageModel(altered, "cpu", **TIGHT)
    assert stopping.generate(PROMPT, 8) == whole[: whole.index(whole[2]) + 1]
    assert stopping.generate(PROMPT, 8, stop_ids=[]) == whole


def test_a_model_too_large_for_the_device_is_refused_unless_it_lies_there(checkpoint, monkeypatch):
    monkeypatch.setattr(Queue, "free_bytes", lambda _: 50_000)
    with pytest.raises(tg.InputError, match=r"its weights take .* and the device has .* free"):
        tg.LanguageModel(checkpoint, "cpu", **TIGHT)
    assert len(tg.LanguageModel(model_of("mixtral"), "cpu", **TIGHT).generate(PROMPT, 2)) == 2


def test_a_checkpoint_without_a_tokenizer_can_be_saved(altered, tmp_path):
    for path in altered.glob("tokenizer*"):
        path.unlink()
    tg.LanguageModel(altered, "cpu", **TIGHT).save(tmp_path / "saved")
    assert tg.LanguageModel(tmp_path / "saved").tokenizer is None


def test_a_damaged_checkpoint_is_refused_by_name(altered):
    shard = next(path for path in altered.glob("*.safetensors") if "lm_head.weight" in load_file(path))
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    damages = {
        r"lm_head.weight in .* has the shape \[2, 2\]": lambda: save_file(
            tensors | {"lm_head.weight": torch.ones(2, 2)}, shard
        ),
        "lacks the weight lm_head.weight": lambda: save_file(
            {k: t for k, t in tensors.items() if "lm_head" not in k}, shard
        ),
        f"{shard.name} is missing or cut short": lambda: shard.write_bytes(shard.read_bytes()[:-1]),
        "has no config.json": (altered / "config.json").unlink,
    }
    for message, damage in damages.items():
        damage()
        with pytest.raises(tg.InputError, match=message):
            tg.LanguageModel(altered, "cpu")


def test_a_saved_model_generates_with_neither_torch_nor_the_compiler(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "_SHARD_BYTES", 100_000)
    lm.save(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    chat = [{"role": "user", "content": "Hi"}]
    script = f"""
import json, sys, tilegate as tg
answers = tg.LanguageModel({str(tmp_path)!r}).generate(["Once", {chat}, {PROMPT}], 6)
print(json.dumps([answers, [name for name in ("torch", "iree.compiler") if name in sys.modules]]))"""
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert json.loads(printed) == [lm.generate(["Once", chat, PROMPT], 6), []]


def test_saving_replaces_only_an_earlier_save_and_only_once_it_is_whole(
    lm, checkpoint, tmp_path, monkeypatch
):
    (tmp_path / "notes.txt").write_text("mine")
    lm.save(tmp_path)
    tg.LanguageModel(tmp_path).save(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(saved, "_shards", lambda _: (_ for _ in ()).throw(OSError(28, "No space left")))
    with pytest.raises(tg.InputError, match="No space left"):
        compiled("llama").save(tmp_path)
    assert before == {path.name: path.read_bytes() for path in tmp_path.iterdir()} and "notes.txt" in before
    assert tg.LanguageModel(tmp_path, dtype=torch.float32).generate(PROMPT, 4) == lm.generate(PROMPT, 4)
    with pytest.raises(tg.InputError, match="was saved with 'f32'"):
        tg.LanguageModel(tmp_path, dtype="bf16")
    with pytest.raises(tg.InputError, match="holds a checkpoint"):
        lm.save(checkpoint)


def test_the_command_answers_a_prompt_standard_input_and_a_chat(lm, tmp_path, capsys, monkeypatch):
    lm.save(tmp_path)

    def answer(*arguments, typed=b"", is_terminal=False):
        monkeypatch.setattr(sys, "stdin", stdin := io.TextIOWrapper(io.BytesIO(typed)))
        stdin.isatty = lambda: is_terminal
        assert main(["generate", str(tmp_path), *arguments, "--max-new-tokens", "6"]) == 0
        printed = capsys.readouterr()
        assert "tokens/s" in printed.err
        return printed.out

    assert answer("Once") == answer(typed=b"\xef\xbb\xbfOnce\r\n") == lm.generate("Once", 6) + "\n"
    first = lm.generate(chat := [{"role": "user", "content": "Hi"}], 6)
    assert answer("Hi", "--chat") == answer("--chat", "Hi") == first + "\n"
    second = lm.generate(
        [*chat, {"role": "assistant", "content": first}, {"role": "user", "content": "On"}], 6
    )
    assert answer(typed=b"Hi\n\nOn\n", is_terminal=True) == f"{first}\n{second}\n"


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
    ],
)
def test_a_real_model_gives_transformers_tokens(name):
    chat = [{"role": "user", "content": "Tell a long story about a lighthouse."}]
    with tg.LanguageModel(name, dtype="f32") as lm:
        answer = lm.generate(chat, 100, stop_ids=[], details=True)
    assert answer.prompt_ids == lm.tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert answer.text == lm.tokenizer.decode(answer.ids, skip_special_tokens=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    logits = logits_of(model, answer.prompt_ids + answer.ids)
    assert answer.ids == logits[-101:-1].argmax(1).tolist()
