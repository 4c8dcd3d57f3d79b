"""Five architectures from `transformers`, unmodified and with random weights."""

import torch
import transformers as hf

NAMES = "bert", "gpt2", "llama", "t5", "resnet"
WIDTH = {"vocab_size": 128, "hidden_size": 64, "num_attention_heads": 4}


def build(name, *, full_depth=False, use_cache=False):
    """A model in eval mode, and a function from a batch size to its keyword inputs."""
    torch.manual_seed(0)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "use_cache": use_cache}
    depth = {} if full_depth else {"num_layers" if name == "t5" else "num_hidden_layers": 2}
    if name == "bert":
        model = hf.BertModel(hf.BertConfig(**WIDTH, **depth, intermediate_size=128))
    elif name == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**WIDTH, **depth, **tokens))
    elif name == "llama":
        config = hf.LlamaConfig(**WIDTH, **depth, **tokens, intermediate_size=128, num_key_value_heads=2)
        model = hf.LlamaForCausalLM(config)
    elif name == "t5":
        model = hf.T5Model(hf.T5Config(**WIDTH, **depth, d_ff=128, d_kv=16, use_cache=use_cache))
    else:
        narrow = {} if full_depth else {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32]}
        model = hf.ResNetModel(hf.ResNetConfig(**narrow))

    def inputs(batch):
        if name == "resnet":
            return {"pixel_values": torch.randn(batch, 3, 64, 64)}
        decoder = {"decoder_input_ids": torch.randint(0, 100, (batch, 8))} if name == "t5" else {}
        return {"input_ids": torch.randint(0, 100, (batch, 16)), **decoder}

    return model.eval(), inputs
