"""Fine-tunes all of a pretrained T5, and saves its state on the main process alone, with hooks."""

import torch
import transformers
from common import ACCUMULATION, Record, numbers, start

STEPS = 3
WORDS = [("house", "Haus"), ("water", "Wasser"), ("child", "Kind"), ("book", "Buch"), ("city", "Stadt")]

args, accelerator = start(resume=None)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model, dropout_rate=0.0)
groups = [
    {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=1e-5)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, (STEPS + 1) * accelerator.num_processes)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, numbers(accelerator, STEPS))


def save_model(models, weights, folder):
    if accelerator.is_main_process:
        models[0].save_pretrained(f"{folder}/model")
    weights.pop()


def load_model(models, folder):
    models.pop().load_state_dict(transformers.AutoModelForSeq2SeqLM.from_pretrained(f"{folder}/model").state_dict())


accelerator.register_save_state_pre_hook(save_model)
accelerator.register_load_state_pre_hook(load_model)
record = Record(accelerator, args.output_dir)
if args.resume:
    accelerator.load_state(args.resume)
    loader = accelerator.skip_first_batches(loader, ACCUMULATION)


def encoded(texts):
    return tokenizer(texts, padding="max_length", max_length=10, truncation=True, return_tensors="pt")


for batch in loader:
    pairs = [WORDS[number % len(WORDS)] for number in batch.tolist()]
    inputs = encoded([f"the {english} is here" for english, _ in pairs]).to(accelerator.device)
    labels = encoded([f"hier ist {german}" for _, german in pairs]).input_ids.to(accelerator.device)
    with accelerator.accumulate(model):
        loss = model(**inputs, labels=labels).loss
        accelerator.backward(loss)
        norm = accelerator.clip_grad_norm_(model.parameters(), 1.0) if accelerator.sync_gradients else None
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    record.add(loss, norm)
    if accelerator.sync_gradients and len(record.steps) == 1 and accelerator.is_main_process and not args.resume:
        accelerator.save_state(args.output_dir / "state")

if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(args.output_dir / "model")
record.close()
