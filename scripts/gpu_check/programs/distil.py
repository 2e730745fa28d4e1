"""Distils one small language model into another, and records the run. It is written for accelerate, and knows no dt."""

import json
import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator

STEPS, ACCUMULATION, BATCH, LENGTH, VOCABULARY = 8, 2, 4, 32, 128


def language_model() -> torch.nn.Module:
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
    config = transformers.LlamaConfig.from_dict(
        {**sizes, "num_attention_heads": 2, "tie_word_embeddings": True, "use_cache": False, "initializer_range": 0.1}
    )
    model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return model


def flat(weights: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([weights[name].detach().cpu().flatten() for name in sorted(weights)])


def main(record: Path, precision: str) -> None:
    accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=ACCUMULATION)
    torch.manual_seed(0)
    teacher, student = language_model().requires_grad_(False), language_model()
    start = flat(student.state_dict())
    student.gradient_checkpointing_enable()  # type: ignore[operator]
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3, eps=1e-5)
    batches = torch.randint(VOCABULARY, (STEPS * ACCUMULATION, BATCH, LENGTH))
    teacher, student, optimizer = accelerator.prepare(teacher, student, optimizer)

    losses, norms = [], []
    for batch in batches:
        tokens = batch.to(accelerator.device)
        with accelerator.accumulate(student):
            loss = torch.nn.functional.mse_loss(student(tokens).logits, teacher(tokens).logits)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norms.append(float(accelerator.clip_grad_norm_(student.parameters(), 0.5)))
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    moved = flat(accelerator.get_state_dict(student)) - start
    figures = {"loss": losses, "norm": norms, "weights": moved.tolist()}
    record.write_text(json.dumps({"device": accelerator.device.type, **figures}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
