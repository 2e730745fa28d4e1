"""What kohya's trainers do to captions, with the draws that the manual states, on transformers' models."""

import torch
from reference_trainer import derive, shuffled

CAPTION_STREAM, SHUFFLE_STREAM = 7, 1
CHUNK = 75


def drawn_caption(caption, flags, seed, dropout_draw):
    rate = flags.get("caption_dropout_rate", flags.get("proportion_empty_prompts", 0))
    if derive(seed, *dropout_draw) / 2**64 < rate:
        return ""
    if not flags.get("shuffle_caption"):
        return caption
    tags, kept = [tag.strip() for tag in caption.split(",")], flags.get("keep_tokens", 0)
    order = shuffled(len(tags) - kept, derive(seed, CAPTION_STREAM, SHUFFLE_STREAM))
    return ", ".join(tags[:kept] + [tags[kept + place] for place in order])


def read_in_chunks(clip, tokenizer, caption, flags):
    """Returns transformers' output for the caption's chunks, as one batch."""
    tokens = tokenizer(caption, add_special_tokens=False).input_ids
    starts = range(0, flags.get("tokenizer_max_length", 77) - 2, CHUNK)
    chunks = [[tokenizer.bos_token_id, *tokens[i : i + CHUNK], tokenizer.eos_token_id] for i in starts]
    padded = tokenizer.pad({"input_ids": chunks}, padding="max_length", max_length=CHUNK + 2, return_tensors="pt")
    mask = padded.attention_mask if flags.get("text_encoder_use_attention_mask") else None
    return clip(padded.input_ids, attention_mask=mask, output_hidden_states=True)


def joined(states):
    """The chunks lose their own first and last states, but for the very first and the very last."""
    return torch.cat([states[0, :1], *(chunk[1:-1] for chunk in states), states[-1, -1:]])[None]


def encode_caption(clips, caption, flags):
    """Returns the states that the UNet attends to, and SDXL's pooled state."""
    outputs = [read_in_chunks(clip, tokenizer, caption, flags) for clip, tokenizer in clips]
    if len(clips) == 2:
        return torch.cat([joined(output.hidden_states[-2]) for output in outputs], 2), outputs[1].text_embeds[:1]
    (norm,) = (layer for name, layer in clips[0][0].named_modules() if name.endswith("final_layer_norm"))
    return joined(norm(outputs[0].hidden_states[-flags.get("clip_skip", 1)])), None
