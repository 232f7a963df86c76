"""MambaLM under the real Trainer, PEFT, DDP and FSDP2, each against a plain run."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from mamba_kernels.nn import MambaLM
from mamba_kernels.nn.graphs import is_replayable
from models import small_model
from reference import relative_error

pytestmark = pytest.mark.slow
TOKENS = torch.tensor([[4, 9, 17, 5, 22, 8]])
DOCUMENTS = [[(7 * n * t + n) % 64 for t in range(n)] for n in (3, 9, 4, 6)]
RATE = 0.1


def train_plainly(model, steps, smoothing=0.0):
    """Gradient descent on all the documents, each run alone."""
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(steps):
        logits = torch.cat([model(torch.tensor([document]))[0, :-1] for document in DOCUMENTS])
        targets = torch.tensor([token for document in DOCUMENTS for token in document[1:]])
        optimizer.zero_grad()
        F.cross_entropy(logits, targets, label_smoothing=smoothing).backward()
        optimizer.step()
    return model


def pad(features):
    rows = [torch.tensor(feature["input_ids"]) for feature in features]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def trainer_for(model, folder, collator=pad, checkpointing=False, tokenizer=None, **settings):
    """Each step accumulates two batches, of different numbers of tokens."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    is_renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    settings["activation_checkpointing" if is_renamed else "gradient_checkpointing"] = checkpointing
    arguments = transformers.TrainingArguments(
        folder,
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2},
        **{"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"},
        **{"max_grad_norm": 0, "save_steps": 1, "use_cpu": True, "disable_tqdm": True},
        **settings,
    )
    data = [{"input_ids": document, "source": "unused"} for document in DOCUMENTS]
    return transformers.Trainer(model, arguments, collator, data, data, processing_class=tokenizer)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("way", ["padded", "packed", "checkpointed", "smoothed"])
def test_the_trainer_takes_the_steps_of_a_plain_loop(tmp_path, way):
    transformers, model = pytest.importorskip("transformers"), small_model()
    expected = train_plainly(copy.deepcopy(model), 2, smoothing=0.1 * (way == "smoothed"))
    settings = {
        "padded": {},
        "packed": {"collator": transformers.DataCollatorWithFlattening()},
        "checkpointed": {"checkpointing": True},
        "smoothed": {"label_smoothing_factor": 0.1},
    }
    trainer_for(model, tmp_path, **settings[way]).train()
    assert (model.backbone.checkpointing is not None) == (way == "checkpointed")
    assert_same_weights(model, expected)
    model.save_pretrained(tmp_path / "final")
    loaded = MambaLM.from_pretrained(tmp_path / "final")
    assert loaded.lm_head.weight is loaded.backbone.embeddings.weight
    assert torch.equal(loaded.generate(TOKENS, 5), expected.generate(TOKENS, 5))
    assert repr(model).startswith("MambaLM(")


def test_the_trainer_in_mixed_precision(tmp_path):
    model = small_model()
    before, expected = model(TOKENS), train_plainly(copy.deepcopy(model), 2)(TOKENS)
    trainer_for(model, tmp_path, bf16=True).train()
    assert relative_error(model(TOKENS), expected) < 0.15 * relative_error(before, expected)
    greedy = model.generate(TOKENS, 1)  # accelerate has wrapped `forward`, and leaves it so.
    assert greedy[0, -1] == model(TOKENS)[0, -1].argmax() and model.generate(TOKENS, 3).numel() == 9


def test_the_trainer_evaluates_and_resumes(tmp_path):
    transformers, model = pytest.importorskip("transformers"), small_model()
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, unk_token="<end>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    trainer = trainer_for(model, tmp_path, tokenizer=tokenizer)
    trainer.train()
    batch = pad([{"input_ids": document} for document in DOCUMENTS])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    resumed = small_model()
    trainer_for(resumed, tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same_weights(resumed, model)


@pytest.mark.parametrize(
    "targets",
    [["in_proj"], ["x_proj"], ["dt_proj"], ["out_proj"], ["lm_head"], ["embeddings"], "all-linear"],
    ids=str,
)
def test_lora_learns_merges_and_saves(tmp_path, device, targets):
    peft, tokens = pytest.importorskip("peft"), TOKENS.to(device)
    base = small_model(device=device)
    before, config = base(tokens), peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(base, config)
    output = adapted(tokens, labels=tokens)
    output.loss.backward()
    assert relative_error(output.logits, before) > 1e-3 and is_replayable(base)
    assert all(p.grad.any() for p in adapted.parameters() if p.requires_grad)
    with pytest.raises(ValueError, match="the weights must fit"):
        base.save_pretrained(tmp_path)

    greedy = adapted.generate(tokens, 20)
    adapted.merge_and_unload().save_pretrained(tmp_path)
    merged = MambaLM.from_pretrained(tmp_path, device=device)
    assert relative_error(merged(tokens), output.logits) < 1e-5
    assert torch.equal(merged.generate(tokens, 20), greedy)


@pytest.mark.parametrize("scheme", ["pissa", "olora", "gaussian"])
def test_an_initialisation_on_the_tied_head_leaves_the_logits(scheme):
    peft, model = pytest.importorskip("peft"), small_model()
    expected = model(TOKENS)
    config = peft.LoraConfig(r=1, target_modules="all-linear", init_lora_weights=scheme)
    assert relative_error(peft.get_peft_model(model, config)(TOKENS), expected) < 1e-5


def test_prompt_tuning_trains_and_refuses_to_generate_without_its_prompt():
    peft, model = pytest.importorskip("peft"), small_model()
    sizes = {"num_virtual_tokens": 2, "num_attention_heads": 1}
    adapted = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", **sizes))
    adapted(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad.any() for p in adapted.parameters() if p.requires_grad)
    with pytest.raises(NotImplementedError, match="virtual tokens"):
        adapted.generate(input_ids=TOKENS, max_new_tokens=2)
    assert model.generate(TOKENS, 2).shape == (1, 8)


def test_lora_under_the_trainer_with_checkpointing(tmp_path):
    peft, base = pytest.importorskip("peft"), small_model()
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(copy.deepcopy(base), config)
    expected = train_plainly(copy.deepcopy(adapted), 2)
    trainer_for(adapted, tmp_path, checkpointing=True).train()
    assert_same_weights(adapted, expected)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-2")
    assert relative_error(loaded(TOKENS), expected(TOKENS)) < 1e-5
    prompt = {"input_ids": TOKENS, "attention_mask": TOKENS > 5, "max_new_tokens": 5}
    assert torch.equal(loaded.generate(**prompt), expected.generate(**prompt))


def test_layers_in_pytorchs_wrappers_train_and_save(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = small_model()
    expected, layers = train_plainly(copy.deepcopy(model), 1), model.backbone.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        train_plainly(model, 1).save_pretrained(tmp_path)
        assert torch.equal(model.generate(TOKENS, 5), expected.generate(TOKENS, 5))
    assert_same_weights(MambaLM.from_pretrained(tmp_path), expected)


def test_two_processes_match_one(tmp_path):
    script = Path(__file__).parents[1] / "support/two_processes.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    subprocess.run([*torchrun, *local, script, tmp_path], check=True, timeout=300, env=environment)
    assert len(list(tmp_path.glob("*/model.safetensors"))) == 5  # One for each way to train.
