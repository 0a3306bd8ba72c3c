import torch
from transformers import AutoModel

from marula.errors import BadRequest, ModelError
from marula.tasks.base import Options, Task
from marula.tasks.loading import load_model, load_tokenizer


class EmbeddingOptions(Options):
    prompt: str
    normalize: bool = True


class Embedding(Task):
    options = EmbeddingOptions
    warm_up_instance = {"prompt": "Hello"}

    def __init__(self, spec):
        self.model = load_model(AutoModel, spec, may_lack=["pooler"])
        self.tokenizer = load_tokenizer(spec.folder, spec)
        self.parameter_count = self.model.num_parameters()
        self.capacity = spec.settings.max_batch or 16
        self.jobs = []

    def prepare(self, options):
        ids = self.tokenizer(options.prompt).input_ids
        limit = self.model.config.max_position_embeddings
        if not 0 < len(ids) <= limit:
            raise BadRequest(f"it has {len(ids)} tokens, and the model reads 1 to {limit}", "prompt")
        return ids, options.normalize

    def add(self, job):
        self.jobs.append(job)

    def remove(self, job):
        self.jobs.remove(job)

    def step(self):
        job = self.jobs[0]
        ids, normalize = job.work
        states = self.model(torch.tensor([ids], device=self.model.device)).last_hidden_state
        vector = states[0].float().mean(0)
        if normalize:
            vector /= vector.norm()
        self.remove(job)
        return [job.event(result={"embedding": vector.tolist()})]

    def load_adapter(self, name, folder):
        raise ModelError("the embedding task takes no adapters")

    def unload_adapter(self, name):
        pass
