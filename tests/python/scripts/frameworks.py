"""Fine-tunes a language model with a framework, and saves the weights before and after.

usage: frameworks.py trainer|trl|lightning MODEL|tiny OUTPUT [--resume CHECKPOINT] [--deepspeed JSON]
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("model")
parser.add_argument("output", type=Path)
parser.add_argument("--resume")
parser.add_argument("--deepspeed")
args = parser.parse_args()
STEPS, SAVED_AT = 4, 2

torch.manual_seed(0)
if args.model == "tiny":
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes))
    rows = torch.randint(64, (32, 8))
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    texts = [f"The sum of {a} and {b} is {a + b}, and their product is {a * b}." for a in range(4) for b in range(8)]
    rows = torch.tensor([tokenizer(text).input_ids[:12] for text in texts])


def weights():
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def options():
    return {
        "output_dir": args.output,
        "max_steps": STEPS,
        "save_steps": SAVED_AT,
        "learning_rate": 1e-4,
        "adam_epsilon": 1e-5,
        "weight_decay": 0.1,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
        "deepspeed": args.deepspeed,
    }


def with_trainer():
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, transformers.TrainingArguments(**options()), train_dataset=data).train(args.resume)


def with_trl():
    import datasets
    import trl

    data = datasets.Dataset.from_dict({"text": texts})
    trl.SFTTrainer(model, trl.SFTConfig(**options()), train_dataset=data, processing_class=tokenizer).train(args.resume)


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model.train()

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=1e-4, eps=1e-5)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}
            ]

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        args.output, "checkpoint-{step}", save_top_k=-1, auto_insert_metric_name=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        max_steps=STEPS,
        limit_train_batches=2 * SAVED_AT,
        accumulate_grad_batches=2,
        gradient_clip_val=1,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(rows), ckpt_path=args.resume)


before = weights()
globals()[f"with_{args.framework}"]()
after = weights()
if os.environ.get("RANK", "0") == "0":
    torch.save([before, after], args.output / "weights.pt")
    if dt := sys.modules.get("dt_runtime"):
        print("stage", os.environ.get("DT_ZERO_STAGE"), "paged", all(map(dt.is_paged, model.parameters())))
