// What a kernel compiled for the host and the emulator library know of each other. The library
// includes this file, and kernels start with its text.

enum class kg_element : unsigned char { F32, Tf32, F16, Bf16, E4m3, E5m2, E4m3Fnuz, E5m2Fnuz, I8 };
enum class kg_parameter : unsigned char { End, Pointer, F32, I32, I64, TensorMap };
enum class kg_function : unsigned char {
  Sqrt,
  Rsqrt,
  Exp,
  Log,
  Sin,
  Cos,
  Tanh,
  Erf,
  Exp2,
  Log1p,
  Floor,
  Round,
  FastExp2,
  Recip
};

// A matrix instruction.
struct kg_product {
  int m, n, k;
  kg_element a, b;
  bool transposeA, transposeB;
  // How many lanes hold each element of an operand.
  int copies;
};

// The library's functions. A `site` tells one statement of the body from the others.
struct kg_services {
  int (*threadId)();
  int (*blockId)();
  int (*blockCount)();
  void (*iterate)();
  void (*trap)(const char *cause);

  void *(*shared)(int bytes);
  unsigned (*address)(const void *shared, int rank, bool peer);
  void (*load)(void *value, const void *from, int bytes, bool live, const void *site);
  void (*store)(void *to, const void *value, int bytes, bool live, const void *site);
  void (*copyAsync)(void *to, const void *from, bool live, const void *site);
  void (*copyCommit)();
  void (*copyWait)(int pending);
  void (*peerStore)(void *shared, const void *value, int bytes, void *barrier, int rank);

  float (*widenHalf)(unsigned short bits);
  unsigned (*narrowPair)(kg_element type, float low, float high);
  long long (*toInteger)(float value, int bits);
  float (*apply)(kg_function function, float x);
  float (*power)(float x, float y);
  float (*fma)(float x, float y, float z);

  void (*shuffle)(void *value, int bytes, int lane, bool exclusiveOr, const void *site);
  void (*barrier)();
  void (*clusterArrive)();
  void (*clusterWait)();
  void (*gridDependency)(bool wait);
  void (*setRegisters)(int count, bool acquire, const void *site);

  void (*mbarrierInit)(void *barrier, int count);
  void (*mbarrierArrive)(void *barrier, int bytes);
  void (*mbarrierArrivePeer)(void *barrier, int rank);
  void (*mbarrierArriveLate)(void *barrier);
  void (*mbarrierWait)(void *barrier, int parity);
  void (*tmaLoad)(void *to, const void *map, void *barrier, bool multicast, int ranks,
                  const int *at, int axes);
  void (*tmaStore)(void *from, const void *map, const int *at, int axes);
  void (*tmaCommit)();
  void (*tmaWait)(int pending);

  void (*ldmatrix)(void *words, const void *row, int count, bool transpose, const void *site);
  void (*outerProduct)(void *d, const void *a, const void *b, int count, bool integers);
  void (*mma)(const kg_product *product, void *d, const void *a, const void *b, const void *site);
  void (*wgmma)(const kg_product *product, void *d, long long a, const void *fragment, long long b,
                bool keep);
  void (*wgmmaFence)();
  void (*wgmmaCommit)();
  void (*wgmmaWait)(int pending, const void *site);
};

// What a compiled kernel exports, as `kgen_exports`.
struct kg_exports {
  const kg_services **services;
  // Takes the address of each argument.
  void (*invoke)(void *const *arguments);
  const kg_parameter *parameters;
  int lanes, threads, resident;
};
