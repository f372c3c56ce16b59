"""A very small real model as `model.command`, for the worst case. It needs torch and transformers.

    python tests/bench/quality/small_model.py [ANSWER_PREFIX]

ANSWER_PREFIX prefills the completion, which biases the model toward a non-empty answer.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(answer_prefix=""):
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32)
    messages = [{"role": "user", "content": sys.stdin.read()}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(chat + answer_prefix, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=160, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    print(answer_prefix + tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
