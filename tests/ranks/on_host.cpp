#include "tests/ranks/world.h"

shardwright::Device shardwright::test::test_device() { return {}; }
