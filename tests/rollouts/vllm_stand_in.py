"""Stands in for vLLM, under TRL's real adapter and client. It samples from the weights that it is sent.

The server speaks vLLM's HTTP endpoints on the loopback interface. A queue takes the place of NCCL. Call `install` in
a process of its own, since TRL looks for vLLM as it is imported.
"""

import json
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from queue import SimpleQueue
from types import SimpleNamespace

import torch

_weights_in_transit = SimpleQueue()


class Model:
    """With `is_deaf`, it takes weights and keeps its old ones. `noise` is added to its logits, as by other kernels."""

    def __init__(self, model, is_deaf=False, noise=0.0):
        self.model, self.is_deaf, self.noise = model.eval(), is_deaf, noise
        self.generator, self.samples = torch.Generator().manual_seed(0), []

    def load_weights(self, pairs):
        for name, weight in () if self.is_deaf else pairs:
            self.model.get_parameter(name).data.copy_(weight)

    @torch.no_grad()
    def sample(self, prompt, max_tokens, temperature, stop_token_ids, **others):
        assert len(prompt) + max_tokens <= self.model.config.max_position_embeddings
        assert (others["n"], others["top_p"], others["top_k"], others["logprobs"]) == (1, 1, 0, 0)
        ids, logprobs = [], []
        while len(ids) < max_tokens and not set(ids[-1:]) & set(stop_token_ids):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1].float()
            logits += self.noise * torch.randn(len(logits), generator=self.generator)
            distribution = (logits / (temperature or 1)).log_softmax(-1)
            drawn = torch.multinomial(distribution.exp(), 1, generator=self.generator)
            ids.append((drawn if temperature else distribution.argmax()).item())
            logprobs.append(distribution[ids[-1]].item())
        if temperature:
            self.samples.append((prompt, ids, logprobs))
        return ids, logprobs


class LLM:
    """For the colocated mode. A test sets `model`."""

    model = None

    def __init__(self, **options):
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self.model))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=runner))

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, sampling_params, use_tqdm):
        results = []
        for prompt in (each["prompt_token_ids"] for each in prompts):
            ids, logprobs = self.model.sample(prompt, **sampling_params)
            ranked = [{token: SimpleNamespace(rank=1, logprob=x)} for token, x in zip(ids, logprobs, strict=True)]
            output = SimpleNamespace(token_ids=ids, logprobs=ranked)
            results.append(SimpleNamespace(prompt_token_ids=prompt, outputs=[output]))
        return results


def install():
    def send(iterator, group, src, post_iter_func):
        for item in iterator:
            _weights_in_transit.put(post_iter_func(item).clone())

    modules = {
        "vllm": {"__version__": "0.30.0", "LLM": LLM, "RequestOutput": object, "SamplingParams": dict},
        "vllm.sampling_params": {"StructuredOutputsParams": dict},
        "vllm.utils.network_utils": {"get_ip": lambda: "127.0.0.1"},
        "vllm.distributed.weight_transfer.nccl_common": {"trainer_init": lambda info: None},
        "vllm.distributed.weight_transfer.packed_tensor": {"packed_nccl_broadcast_producer": send},
    }
    for name, content in modules.items():
        sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        vars(sys.modules[name]).update(content)
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    from trl.generation.vllm_client import VLLMClient

    connect = VLLMClient.init_communicator  # which asks for the name of a CUDA device, and does nothing with it
    VLLMClient.init_communicator = lambda client, device: connect(client, "cuda")


@contextmanager
def serving(model, logprobs_mode="processed_logprobs"):
    """The address of a server for this `Model`."""

    def completions(prompt, **options):
        choices = []
        for each in prompt:
            ids, values = model.sample(each, **options)
            names = [f"token_id:{token}" for token in ids]
            logprobs = {"tokens": names, "token_logprobs": values, "top_logprobs": [None] * len(ids)}
            choices.append({"prompt_token_ids": each, "token_ids": ids, "logprobs": logprobs})
        return {"choices": choices}

    def update_weights(update_info):
        model.load_weights([(name, _weights_in_transit.get()) for name in update_info["names"]])

    config = {"model_config": {"logprobs_mode": logprobs_mode}, "weight_transfer_config": {"backend": "nccl"}}
    idle = ("/health", "/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update")
    routes = {
        **dict.fromkeys([*idle, "/reset_prefix_cache"], lambda **_: None),
        "/v1/models": lambda: {"data": [{"id": "policy"}]},
        "/server_info": lambda: {"vllm_config": config},
        "/get_world_size": lambda: {"world_size": 1},
        "/v1/completions": completions,
        "/update_weights": update_weights,
    }

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            try:
                status, result = 200, routes[self.path.partition("?")[0]](**body)
            except Exception as error:
                status, result = 400, repr(error)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(result or {}).encode())

        do_GET = do_POST = answer

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
