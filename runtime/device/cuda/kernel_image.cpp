// Holds what nvcc has made of copy_kernel.cu, if the build had one.
#include "runtime/device/cuda/copy_job.h"

#ifdef SHARDWRIGHT_KERNEL_IMAGE
asm(".pushsection .rodata\n"
    ".balign 16\n"
    "shardwright_kernel_image: .incbin \"" SHARDWRIGHT_KERNEL_IMAGE
    "\"\n"
    ".popsection");
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("hidden")]] const char shardwright_kernel_image[];

const void* shardwright::cuda::copy_kernel_image() { return shardwright_kernel_image; }
#else
const void* shardwright::cuda::copy_kernel_image() { return nullptr; }
#endif
