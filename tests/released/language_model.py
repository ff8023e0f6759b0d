"""The transformers model in the stored pickles, which name this module. It has so few parts that
its pickle does not depend on the version of transformers."""

import torch.nn.functional as F
import transformers
from torch import nn


class LanguageModel(transformers.PreTrainedModel):
    def __init__(self):
        super().__init__(transformers.PretrainedConfig())
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        logits = self.head(self.embed(input_ids))
        return logits if labels is None else F.cross_entropy(logits, labels)
