"""Checks every type of model that can be built tiny. Usage: sweep_transformers.py [TYPE...]

Prints a line for each, and then the counts. Fails if one is wrong, or under 95% are exact.
"""

import copy
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

import shardwright as sw
from tiny_models import check_round_trip, tiny

OTHERS = {
    "AutoModelForMaskedLM": "albert bert deberta-v2 distilbert electra esm modernbert nomic_bert "
    "jina_embeddings_v3 roberta",
    "AutoModel": "bert dinov2 vit beit t5 mixtral",
    "AutoModelForSeq2SeqLM": "bart marian pegasus switch_transformers t5 t5gemma",
    "AutoModelForImageTextToText": "aria aya_vision ernie4_5_vl_moe gemma3 glm4v_moe idefics3 "
    "internvl kimi_k25 llava llava_next mistral3 paligemma qwen2_vl qwen2_5_vl qwen3_vl "
    "qwen3_vl_moe qwen3_5_moe",
}


def verdict(model_type, auto):
    try:
        model = tiny(model_type, auto)
    except LookupError as error:
        return "not built", error
    with tempfile.TemporaryDirectory() as folder:
        try:
            copy.deepcopy(model).save_pretrained(folder)
        except Exception as error:
            return "not built", f"save_pretrained() fails: {error}"
    with tempfile.TemporaryDirectory() as folder:
        try:
            check_round_trip(model, Path(folder))
        except sw.Error as error:
            return "refused", error
        except Exception as error:
            return "wrong", repr(error)
    return "exact", ""


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    cases = [(t, "AutoModelForCausalLM") for t in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    cases += [(t, auto) for auto, types in OTHERS.items() for t in types.split()]
    counts = Counter()
    for model_type, auto in cases:
        if model_type in (sys.argv[1:] or transformers.CONFIG_MAPPING):
            result, detail = verdict(model_type, auto)
            counts[result] += 1
            print(
                f"{result}: {model_type} ({auto}) {' '.join(str(detail).split()):.400}", flush=True
            )
    print(dict(counts))
    built = counts.total() - counts["not built"]
    return 0 if not counts["wrong"] and counts["exact"] >= 0.95 * built > 0 else 1


if __name__ == "__main__":
    sys.exit(main())
