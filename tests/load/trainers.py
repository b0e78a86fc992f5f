"""Checkpoints and folders, written by the libraries that researchers train with."""

import warnings

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

WORDS = ["[PAD]", "[UNK]", "the", "loop", "settles", "cycles", "slowly", "café"]


def tokenizer(pad_token="[PAD]"):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]", pad_token=pad_token)


def albert(**changes):
    """A looped transformer whose decoder is tied to its embedding."""
    from transformers import AlbertConfig, AlbertForMaskedLM

    sizes = {"embedding_size": 4, "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_attention_heads": 2, "num_hidden_layers": 6, "max_position_embeddings": 6}
    return AlbertForMaskedLM(AlbertConfig(vocab_size=len(WORDS), **sizes | changes)).eval()


def train_with_transformers(model, folder, steps=2):
    """Leaves `checkpoint-1` and so on in the folder, and the final model in the folder itself."""
    from transformers import Trainer, TrainingArguments

    options = {"max_steps": steps, "save_steps": 1, "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(str(folder), report_to=[], learning_rate=0.01, **options)
    rows = [{"input_ids": torch.tensor([2, 3, 4]), "labels": torch.tensor([2, 3, 4])}] * 2
    trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer())
    trainer.train()
    trainer.save_model()


class ByRows(dcp.DefaultSavePlanner):
    """Stores each matrix as chunks of two rows, as the ranks of a sharded model do."""

    def create_local_plan(self):
        plan = super().create_local_plan()
        items = [part for item in plan.items for part in self.parts(item)]
        return SavePlan(items, planner_data=plan.planner_data)

    def parts(self, item):
        value = self.state_dict[item.index.fqn]
        if not isinstance(value, torch.Tensor) or value.ndim != 2:
            yield item
            return
        for row in range(0, len(value), 2):
            chunk = ChunkStorageMetadata(torch.Size([row, 0]), value[row : row + 2].shape)
            data = TensorWriteData(chunk, TensorProperties.create_from_tensor(value), value.shape)
            index = MetadataIndex(item.index.fqn, chunk.offsets)
            yield WriteItem(index, WriteItemType.SHARD, tensor_data=data)

    def lookup_object(self, index):
        value = self.state_dict[index.fqn]
        if isinstance(value, torch.Tensor) and value.ndim == 2:
            return value[index.offset[0] : index.offset[0] + 2].clone()
        return value


def save_distributed(state, folder):
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, sync_files=False)
    with warnings.catch_warnings(action="ignore"):  # That there is only one process.
        dcp.save(state, storage_writer=writer, planner=ByRows())
    return folder
