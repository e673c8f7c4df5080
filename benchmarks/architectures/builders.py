"""Each builder returns a model, `sample(batch) -> inputs` and `run(model, **inputs) -> outputs`, both by name."""

TOKENS = 16
CACHED_TOKENS = 8
PADDING = 5  # masked positions in the second row of a text batch


def images(batch, size):
    """Random pictures with detail at every scale, and a brightness and contrast of their own."""
    import torch

    layers = [torch.randn(batch, 3, cells, cells) / cells**0.5 for cells in (1, 4, 16, size)]
    pixels = sum(torch.nn.functional.interpolate(layer, size=size, mode="bilinear") for layer in layers)
    return pixels * torch.empty(batch, 1, 1, 1).uniform_(0.7, 1.1)


def tensors(output):
    """A model's result as a flat dictionary of tensors."""
    import torch

    if isinstance(output, torch.Tensor):
        return {"logits": output}
    return {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}


def by_position(model, **inputs):
    return tensors(model(*inputs.values()))


def by_name(model, **inputs):
    return tensors(model(**inputs))


def transformer(class_name, **config):
    import transformers

    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**config))


def classifier(maker, size=64, **options):
    import torchvision

    module, _, function = maker.rpartition(".")
    model = getattr(getattr(torchvision.models, module) if module else torchvision.models, function)
    return model(num_classes=100, **options), lambda batch: {"image": images(batch, size)}, by_position


def resnext():
    from torchvision.models.resnet import Bottleneck

    return classifier("ResNet", block=Bottleneck, layers=[2, 2, 1, 1], groups=8, width_per_group=4)


def convnext():
    from torchvision.models.convnext import CNBlockConfig

    stages = [(48, 96, 2), (96, 192, 2), (192, 384, 3), (384, None, 1)]
    return classifier("ConvNeXt", block_setting=[CNBlockConfig(*stage) for stage in stages])


def segmenter(maker):
    """A segmentation head on MobileNetV3-Small, which torchvision only offers on larger backbones."""
    from torchvision.models import mobilenet_v3_small, segmentation

    backbone = mobilenet_v3_small(dilated=True)
    if maker == "lraspp":
        model = segmentation.lraspp._lraspp_mobilenetv3(backbone, num_classes=21)
    else:
        model = segmentation.deeplabv3._deeplabv3_mobilenetv3(backbone, num_classes=21, aux=False)
    return model, lambda batch: {"image": images(batch, 96)}, by_position


def detector(maker):
    """A detector's backbone and head, without the post-processing, whose shapes depend on the data."""
    from torch.nn import ModuleList
    from torchvision.models import detection

    if maker == "ssdlite":
        whole = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=21)
    else:
        from torchvision.models.resnet import BasicBlock, ResNet

        layers = {"layer2": "0", "layer3": "1"}
        backbone = detection.backbone_utils.BackboneWithFPN(ResNet(BasicBlock, [1, 1, 1, 1]), layers, [128, 256], 64)
        anchors = detection.anchor_utils.AnchorGenerator(((16,), (32,), (64,)), ((1.0,),) * 3)
        whole = getattr(detection, maker)(backbone, num_classes=21, anchor_generator=anchors)

    def run(model, image):
        backbone, head = model
        return head(list(backbone(image).values()))

    return ModuleList([whole.backbone, whole.head]), lambda batch: {"image": images(batch, 128)}, run


def raft():
    from torchvision.models.optical_flow import raft_small

    def sample(batch):
        first = (images(batch, 128) / 2).tanh()  # RAFT takes pixels in [-1, 1], and at least 128 of them a side
        return {"first": first, "second": first.roll((2, 3), dims=(2, 3))}

    def run(model, first, second):
        return {"flow": model(first, second, num_flow_updates=2)[-1]}

    return raft_small(), sample, run


def vision(class_name, size=64, **config):
    return transformer(class_name, **config), lambda batch: {"pixel_values": images(batch, size)}, by_name


def encoder(class_name, **config):
    import torch

    model = transformer(class_name, vocab_size=1000, **config)

    def sample(batch):
        ids = torch.randint(3, 1000, (batch, 2 * TOKENS))  # the first three ids are special tokens
        mask = torch.ones_like(ids)
        ids[1::2, -PADDING:] = model.config.pad_token_id
        mask[1::2, -PADDING:] = 0
        return {"input_ids": ids, "attention_mask": mask}

    return model, sample, by_name


def decoder(class_name, vocab_size=1000, **config):
    """A step over several tokens, after a left-padded prompt whose keys and values the model computed itself."""
    import torch
    from transformers import DynamicCache

    model = transformer(class_name, vocab_size=vocab_size, **config)

    def run(model, input_ids, attention_mask, **past):
        cache = DynamicCache()
        for index in range(len(past) // 2):
            cache.update(past[f"past_key_{index}"], past[f"past_value_{index}"], index)
        result = model(input_ids=input_ids, attention_mask=attention_mask, past_key_values=cache, use_cache=True)
        outputs = {"logits": result.logits}
        for index, layer in enumerate(result.past_key_values.layers):
            outputs[f"present_key_{index}"] = layer.keys
            outputs[f"present_value_{index}"] = layer.values
        return outputs

    def sample(batch):
        ids = torch.randint(3, vocab_size, (batch, CACHED_TOKENS + TOKENS))
        mask = torch.ones_like(ids)
        mask[1::2, :PADDING] = 0
        prompt = run(model, ids[:, :CACHED_TOKENS], mask[:, :CACHED_TOKENS])
        past = {name.replace("present", "past"): value for name, value in prompt.items() if name != "logits"}
        return {"input_ids": ids[:, CACHED_TOKENS:].contiguous(), "attention_mask": mask, **past}

    return model, sample, run


def speech(class_name, input_name, shape, **config):
    import torch

    return transformer(class_name, **config), lambda batch: {input_name: torch.randn(batch, *shape)}, by_name


def whisper():
    import torch

    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 512}
    config = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    config |= {"d_model": 128, "vocab_size": 1000, "pad_token_id": 0, "max_source_positions": 50, "use_cache": False}

    def sample(batch):  # the encoder halves the 100 frames to its 50 positions
        return {
            "input_features": torch.randn(batch, 80, 100),
            "decoder_input_ids": torch.randint(1000, (batch, TOKENS)),
        }

    return transformer("WhisperForConditionalGeneration", **config), sample, by_name
