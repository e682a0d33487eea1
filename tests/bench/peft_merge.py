"""Times PEFT's way to merge an adapter: BASE ADAPTER OUT. Imports are not timed."""

import json
import sys
import time

from peft import PeftModel
from transformers import LlamaForCausalLM

from rank_meter import memory_status

base, adapter, out = sys.argv[1:]
start = time.perf_counter()
model = PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(base), adapter)
model.merge_and_unload().save_pretrained(out)
seconds = time.perf_counter() - start
print(json.dumps({"rank": 0, "seconds": seconds, "peak": memory_status("VmHWM")}))
