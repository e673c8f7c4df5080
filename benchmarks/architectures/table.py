"""The architectures, their sizes and their exporters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .builders import (
    classifier,
    convnext,
    decoder,
    detector,
    encoder,
    raft,
    resnext,
    segmenter,
    speech,
    vision,
    whisper,
)


@dataclass(frozen=True)
class Architecture:
    """How to build a model, and whether the dynamo or the TorchScript exporter writes it."""

    family: str
    dynamo: bool
    held_out: bool
    build: Callable
    batch: int


def row(family, dynamo, held_out, build, *arguments, **options):
    batch = 2 if build in (encoder, decoder) else 1
    return Architecture(family, dynamo, held_out, partial(build, *arguments, **options), batch)


conv = partial(row, "convolutional")
attention = partial(row, "attention")
causal = partial(row, "decoder")
segmentation = partial(row, "segmentation")
detection = partial(row, "detection")
flow = partial(row, "flow")
audio = partial(row, "speech")

DYNAMO, SCRIPT = True, False
HELD, OPEN = True, False

BASE = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL = BASE | {"intermediate_size": 512}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 32}
VIT = SMALL | {"image_size": 64, "patch_size": 16}
GEMMA = GROUPED | {"query_pre_attn_scalar": 32, "attn_implementation": "eager"}  # only eager caps attention scores
DEBERTA = SMALL | {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
DISTILBERT = {"dim": 128, "n_layers": 2, "n_heads": 4, "hidden_dim": 512}
T5 = {"d_model": 128, "d_kv": 16, "d_ff": 512, "num_layers": 2, "feed_forward_proj": "gated-gelu"}
SWIN = {"patch_size": [4, 4], "embed_dim": 64, "depths": [2, 2], "num_heads": [2, 4], "window_size": [4, 4]}
DENSENET = {"growth_rate": 24, "block_config": (3, 4, 6, 4)}
SEGFORMER = {"depths": [1, 1, 1, 1], "decoder_hidden_size": 128, "num_labels": 21}
RESNET = {"model_type": "resnet", "embedding_size": 32, "hidden_sizes": [32, 64, 128, 256], "depths": [1, 1, 1, 1]}
PYRAMID = RESNET | {"out_indices": [1, 2, 3, 4]}
UPERNET = {"backbone_config": PYRAMID, "hidden_size": 64, "pool_scales": [1, 2, 4], "use_auxiliary_head": False}
DPT = VIT | {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3], "fusion_hidden_size": 64}
DPT |= {"neck_hidden_sizes": [32, 64, 128, 128]}
DETR = {"backbone_config": RESNET, "d_model": 128, "encoder_layers": 2, "decoder_layers": 2, "num_queries": 20}
DETR |= {"encoder_ffn_dim": 512, "decoder_ffn_dim": 512, "num_labels": 21}
YOLOS = VIT | {"image_size": [96, 96], "num_detection_tokens": 20, "num_labels": 21}
WAVE = SMALL | {"input_name": "input_values", "shape": (8000,), "conv_dim": [64] * 7, "num_conv_pos_embeddings": 32}
AST = SMALL | {"input_name": "input_values", "shape": (100, 64), "max_length": 100, "num_mel_bins": 64}

ARCHITECTURES = {
    "mobilenet_v3": conv(SCRIPT, OPEN, classifier, "mobilenet_v3_small", size=96),
    "efficientnet_b0": conv(DYNAMO, OPEN, classifier, "efficientnet_b0", size=96),
    "resnet18": conv(SCRIPT, OPEN, classifier, "resnet18"),
    "densenet": conv(DYNAMO, OPEN, classifier, "DenseNet", **DENSENET),
    "shufflenet": conv(DYNAMO, OPEN, classifier, "shufflenet_v2_x0_5", size=96),
    "squeezenet": conv(SCRIPT, OPEN, classifier, "squeezenet1_1", size=96),
    "convnext": conv(DYNAMO, OPEN, convnext),
    "googlenet": conv(SCRIPT, OPEN, classifier, "googlenet", aux_logits=False, init_weights=False),
    "resnext": conv(DYNAMO, HELD, resnext),
    "regnet": conv(SCRIPT, HELD, classifier, "regnet_y_400mf"),
    "mnasnet": conv(DYNAMO, HELD, classifier, "mnasnet0_5", size=96),
    "mobilenet_v2": conv(SCRIPT, HELD, classifier, "mobilenet_v2", size=96),
    "bert": attention(SCRIPT, OPEN, encoder, "BertModel", **SMALL),
    "distilbert": attention(DYNAMO, OPEN, encoder, "DistilBertForMaskedLM", **DISTILBERT),
    "deberta_v2": attention(DYNAMO, OPEN, encoder, "DebertaV2Model", **DEBERTA),
    "mpnet": attention(SCRIPT, OPEN, encoder, "MPNetModel", **SMALL),
    "t5_encoder": attention(SCRIPT, OPEN, encoder, "T5EncoderModel", **T5),  # dynamo fails on a view in its attention
    "vit": attention(SCRIPT, OPEN, vision, "ViTModel", **VIT),
    "swin": attention(DYNAMO, OPEN, classifier, "SwinTransformer", **SWIN),
    "clip_vision": attention(SCRIPT, OPEN, vision, "CLIPVisionModelWithProjection", **VIT),
    "roberta": attention(DYNAMO, HELD, encoder, "RobertaModel", **SMALL),
    "albert": attention(SCRIPT, HELD, encoder, "AlbertModel", embedding_size=64, **SMALL),
    "dinov2": attention(SCRIPT, HELD, vision, "Dinov2Model", image_size=64, patch_size=8, **BASE),
    "modernbert": attention(DYNAMO, HELD, encoder, "ModernBertModel", pad_token_id=0, local_attention=16, **SMALL),
    "llama": causal(DYNAMO, OPEN, decoder, "LlamaForCausalLM", **GROUPED),
    "gemma2": causal(DYNAMO, OPEN, decoder, "Gemma2ForCausalLM", **GEMMA),
    "gpt2": causal(SCRIPT, OPEN, decoder, "GPT2LMHeadModel", **BASE),
    "qwen2": causal(SCRIPT, OPEN, decoder, "Qwen2ForCausalLM", **GROUPED),
    "phi": causal(DYNAMO, OPEN, decoder, "PhiForCausalLM", **SMALL),
    "opt": causal(SCRIPT, OPEN, decoder, "OPTForCausalLM", ffn_dim=512, **BASE),
    "qwen3": causal(DYNAMO, HELD, decoder, "Qwen3ForCausalLM", **GROUPED),
    "gpt_neox": causal(SCRIPT, HELD, decoder, "GPTNeoXForCausalLM", **SMALL),
    "bloom": causal(DYNAMO, HELD, decoder, "BloomForCausalLM", **BASE),
    "mistral": causal(SCRIPT, HELD, decoder, "MistralForCausalLM", sliding_window=12, **GROUPED),
    "segformer": segmentation(DYNAMO, OPEN, vision, "SegformerForSemanticSegmentation", size=128, **SEGFORMER),
    "lraspp": segmentation(SCRIPT, OPEN, segmenter, "lraspp"),
    "dpt": segmentation(SCRIPT, OPEN, vision, "DPTForSemanticSegmentation", num_labels=21, **DPT),
    "deeplabv3": segmentation(SCRIPT, HELD, segmenter, "deeplabv3"),
    "upernet": segmentation(DYNAMO, HELD, vision, "UperNetForSemanticSegmentation", size=128, num_labels=21, **UPERNET),
    "detr": detection(DYNAMO, OPEN, vision, "DetrForObjectDetection", size=128, **DETR),
    "ssdlite": detection(SCRIPT, OPEN, detector, "ssdlite"),
    "fcos": detection(DYNAMO, OPEN, detector, "FCOS"),
    "yolos": detection(SCRIPT, HELD, vision, "YolosForObjectDetection", **YOLOS),
    "raft": flow(SCRIPT, OPEN, raft),
    "whisper": audio(DYNAMO, OPEN, whisper),
    "wav2vec2": audio(SCRIPT, OPEN, speech, "Wav2Vec2ForCTC", **WAVE),
    "ast": audio(DYNAMO, OPEN, speech, "ASTModel", **AST),
    "hubert": audio(DYNAMO, HELD, speech, "HubertModel", feat_extract_norm="layer", do_stable_layer_norm=True, **WAVE),
}

TINYLLAMA = {"hidden_size": 2048, "num_hidden_layers": 22, "num_attention_heads": 32, "num_key_value_heads": 4}
TINYLLAMA |= {"intermediate_size": 5632, "vocab_size": 32000}
LARGE = {"llama-1b": causal(DYNAMO, OPEN, decoder, "LlamaForCausalLM", **TINYLLAMA)}
