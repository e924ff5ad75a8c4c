"""Train a small sparse autoencoder on GPT-2 with sparsify, to try the guide with. It knows only the example's texts."""

from pathlib import Path

import pandas as pd
import torch
from sparsify import SparseCoder, SparseCoderConfig

import carrylens

pairs = pd.read_csv(Path(__file__).with_name("indirect_objects.csv"))
recorded = carrylens.open_model("openai-community/gpt2").record(list(pairs["source"]), "L9OUT", at=slice(1, None))
vectors = recorded["L9OUT"].flatten(0, 1)
vectors = vectors[~vectors[:, 0].isnan()]

torch.manual_seed(0)
coder = SparseCoder(vectors.shape[1], SparseCoderConfig(num_latents=1024, k=16))
coder.b_dec.data = vectors.mean(0)
optimizer = torch.optim.Adam(coder.parameters(), 0.002)
for _ in range(400):
    optimizer.zero_grad()
    coder(vectors[torch.randint(len(vectors), (256,))]).fvu.backward()
    optimizer.step()
coder.save_to_disk("dictionaries/h.9")
