"""plait run -n 2 python examples/pipeline_finetune.py [model] [folder to save to]"""

import sys

import torch
from transformers import AutoTokenizer

from plait.torch import Pipeline

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
folder = sys.argv[2] if len(sys.argv) > 2 else "finetuned"
tokenizer = AutoTokenizer.from_pretrained(name)
texts = [f"Q: Who keeps the {thing}?\nA: Ada keeps the {thing}." for thing in ("key", "old map")]
batch = tokenizer([text + tokenizer.eos_token for text in texts], padding=True, return_tensors="pt")
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

pipe = Pipeline.from_pretrained(name, microbatches=2, dtype=torch.float32)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-4)
for step in range(10):
    print(f"step {step}: loss {pipe.step(batch, labels):.3f}")
    optimizer.step()
    optimizer.zero_grad()

pipe.save_pretrained(folder)
prompt = tokenizer("Q: Who keeps the lamp?\nA:", return_tensors="pt")
print(repr(tokenizer.decode(pipe.generate(prompt, max_new_tokens=12, do_sample=False)[0])))
