"""Store a teacher's most likely tokens beside a dataset, so that distillation can run without the teacher.

python examples/teacher_top_k.py HuggingFaceTB/SmolLM2-360M-Instruct examples/data/chat.jsonl top_k.parquet
axo train examples/distill.yaml --dataset top_k.parquet --teacher_model_name_or_path null
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from axo_core import prepare_dataset

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("teacher")
parser.add_argument("dataset")
parser.add_argument("output", help="a Parquet file")
parser.add_argument("--k", type=int, default=32)
parser.add_argument("--max_seq_length", type=int, default=2048)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.teacher)
teacher = AutoModelForCausalLM.from_pretrained(options.teacher, device_map="auto", dtype="auto")


@torch.no_grad()
def top_k(row):
    logits = teacher(torch.tensor([row["input_ids"]], device=teacher.device)).logits[0]
    # Entry i is the distribution that token i was drawn from. The first token has none, and its entry is never read.
    top = logits.float().log_softmax(-1).roll(1, 0).topk(options.k)
    return {"teacher_token_ids": top.indices.int().cpu().numpy(), "teacher_logprobs": top.values.cpu().numpy()}


data = prepare_dataset(options.dataset, tokenizer, max_seq_length=options.max_seq_length)
data.map(top_k, new_fingerprint="top-k", keep_in_memory=True).to_parquet(options.output)
