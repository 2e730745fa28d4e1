"""Learns two added tokens, then adapters and tokens together, with a masked loss and one on attention maps."""

import itertools

import numpy as np
import peft
import torch
from common import TYPES, Record, drawn, numbers, start
from diffusers import DDPMScheduler, StableDiffusionPipeline
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel, cast_training_params
from safetensors.torch import save_file

FIRST_PHASE, STEPS = 2, 5

args, accelerator = start(adapter="boft")
dtype, device = TYPES[args.mixed_precision], accelerator.device
parts = StableDiffusionPipeline.from_pretrained(args.model)
tokenizer, text_encoder, vae, unet = parts.tokenizer, parts.text_encoder, parts.vae, parts.unet
schedule = DDPMScheduler.from_config(parts.scheduler.config)
del parts
for model in (text_encoder, vae, unet):
    model.requires_grad_(False)
text_encoder.to(device)
vae.to(device, dtype)
unet.to(device, dtype)
unet.enable_gradient_checkpointing()

tokenizer.add_tokens(["<first>", "<second>"])
added = tokenizer.convert_tokens_to_ids(["<first>", "<second>"])
text_encoder.resize_token_embeddings(len(tokenizer), mean_resizing=False)
table = text_encoder.get_input_embeddings().weight
table.data[added] = table.data[[3, 4]]
table.requires_grad_(True)
prompt = "a <first> and a <second>"
ids = tokenizer(prompt, padding="max_length", return_tensors="pt").input_ids.to(device)
place = ids[0].tolist().index(added[0])


class KeepsMaps:
    maps = None

    def __call__(self, attention, hidden_states, encoder_hidden_states, attention_mask=None):
        query = attention.head_to_batch_dim(attention.to_q(hidden_states))
        key, value = (attention.head_to_batch_dim(f(encoder_hidden_states)) for f in (attention.to_k, attention.to_v))
        self.maps = attention.get_attention_scores(query, key)
        return attention.to_out[0](attention.batch_to_head_dim(torch.bmm(self.maps, value)))


keeper = KeepsMaps()
unet.down_blocks[0].attentions[0].transformer_blocks[0].attn2.set_processor(keeper)


def prepare_optimizer(groups):
    optimizer = torch.optim.AdamW(groups, lr=2e-3, eps=1e-4)
    rules = f"1:{2 * accelerator.num_processes},0.5"
    return accelerator.prepare(optimizer, get_scheduler("piecewise_constant", optimizer, step_rules=rules))


text_encoder, loader = accelerator.prepare(text_encoder, numbers(accelerator, STEPS))
optimizer, scheduler = prepare_optimizer([table])
original = table.data.clone()
others = torch.ones(len(tokenizer), dtype=torch.bool)
others[added] = False
record = Record(accelerator, args.output_dir)
average, adapters = None, {}

for batch in loader:
    if len(record.steps) == FIRST_PHASE and average is None:
        torch.manual_seed(1)
        targets = ["to_q", "to_v"]
        unet = peft.get_peft_model(
            unet,
            peft.BOFTConfig(boft_block_size=2, target_modules=targets)
            if args.adapter == "boft"
            else peft.LoraConfig(r=2, target_modules=targets),
        )
        cast_training_params(unet)
        adapters = {name: p for name, p in unet.named_parameters() if p.requires_grad}
        average = EMAModel(adapters.values(), decay=0.5)
        unet = accelerator.prepare(unet)
        optimizer, scheduler = prepare_optimizer([{"params": list(adapters.values())}, {"params": [table], "lr": 5e-4}])

    with accelerator.accumulate(unet, text_encoder):
        with torch.no_grad():
            latents = vae.encode(drawn(batch, 3, 64, 64).to(dtype)).latent_dist.mode() * vae.config.scaling_factor
        noise, mask = drawn(batch, 4, 8, 8, salt=1), drawn(batch, 1, 8, 8, salt=2) > 0
        times = batch * 47 % 1000
        context = text_encoder(ids.expand(len(batch), -1))[0]
        prediction = unet(schedule.add_noise(latents.float(), noise, times).to(dtype), times, context.to(dtype)).sample
        attended = keeper.maps[:, :, place].float().view(len(batch), -1, 8, 8).mean(1, keepdim=True)
        loss = ((prediction.float() - noise) * mask).square().mean() + (30 * attended - mask.float()).square().mean()
        accelerator.backward(loss)
        norm = None
        if accelerator.sync_gradients:
            norm = accelerator.clip_grad_norm_(unet.parameters() if adapters else text_encoder.parameters(), 0.01)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        with torch.no_grad():
            accelerator.unwrap_model(text_encoder).get_input_embeddings().weight[others] = original[others]
    record.add(loss, norm)
    if not accelerator.sync_gradients or average is None:
        continue

    average.step(adapters.values())
    if accelerator.is_main_process and len(record.steps) == STEPS - 1:
        average.store(adapters.values())
        average.copy_to(adapters.values())
        pipeline = StableDiffusionPipeline.from_pretrained(
            args.model,
            tokenizer=tokenizer,
            text_encoder=accelerator.unwrap_model(text_encoder),
            unet=accelerator.unwrap_model(unet).base_model.model,
            dtype=dtype,
        ).to(device)
        with accelerator.autocast():
            pictures = pipeline(prompt, num_inference_steps=2, generator=torch.Generator().manual_seed(3)).images
        np.save(args.output_dir / "picture.npy", np.asarray(pictures[0]))
        del pipeline
        average.restore(adapters.values())

if accelerator.is_main_process:
    accelerator.unwrap_model(unet).save_pretrained(args.output_dir / "adapter")
    accelerator.unwrap_model(text_encoder).save_pretrained(args.output_dir / "text_encoder")
    trained = itertools.chain(adapters.items(), [("table", table)])
    save_file({name: p.detach().cpu() for name, p in trained}, args.output_dir / "trained.safetensors")
record.close()
