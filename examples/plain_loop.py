"""HiLP under a plain PyTorch loop, with none of the trainer: hilp.py, the core and torch.optim are all that it uses.

python examples/plain_loop.py [TEXT_FILE [STEPS]]
"""

import argparse
import sys
from pathlib import Path

import torch

import nanofuture as nf

sys.path.append(str(Path(__file__).parents[1]))  # where hilp.py is
from hilp import Config, HiLP  # noqa: E402


def train(text: bytes, steps: int = 300) -> HiLP:
    torch.manual_seed(0)
    cfg = Config(layers=2, vocab_size=256, seq_len=64, batch_size=16, steps=steps, lr=5e-3)  # a token is a byte
    model = HiLP(cfg)
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)

    backbone = [p for name, p in model.named_parameters() if name.startswith("lm.")]
    others = [p for name, p in model.named_parameters() if not name.startswith("lm.")]
    optimizer = torch.optim.AdamW([{"params": backbone, "lr": cfg.lr}, {"params": others, "lr": cfg.latent_lr}])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: nf.schedule(cfg, step))

    for step in range(cfg.steps):
        starts = torch.randint(len(data) - cfg.seq_len, (cfg.batch_size, 1))  # (B, 1)
        tokens = data[starts + torch.arange(cfg.seq_len + 1)].long()  # (B, T+1): nanoGPT's x and y in one
        loss, terms = model(nf.Batch.of(tokens))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.clip)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 50 == 0 or step == cfg.steps - 1:
            print(f"step {step}:", ", ".join(f"{name} {value.item():.3f}" for name, value in terms.items()))
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=Path(argparse.__file__), help="unset: a file of Python's")
    parser.add_argument("steps", nargs="?", type=int, default=300)
    args = parser.parse_args()
    if not args.text.is_file() or args.text.stat().st_size <= 64:
        sys.exit(f"error: {args.text} must be a file of more than 64 bytes")
    train(args.text.read_bytes(), args.steps)
