// libtorch's link to the run-time compiler and the driver. For NVIDIA the compiler is the real NVRTC. For AMD it only hands
// the source back.
#include <stdlib.h>
#include <string.h>

int stand_in_load_module(void **module, const void *code);
int stand_in_get_function(void **function, void *module, const char *name);
int stand_in_launch(void *function, unsigned blocks, unsigned threads, void *stream, void *arguments);

// Compiling and testing the kernels takes seconds, so the card refuses unless a test asks for them.
static int refusal(void) { return getenv("STAND_IN_KERNELS") ? 0 : 801; }

#ifdef FOR_hip
#define DRIVER(cuda, hip) hip

int hiprtcCreateProgram(char **program, const char *source, const char *name, int count, void *headers, void *names) {
  return *program = strdup(source), refusal();
}
int hiprtcCompileProgram(char *program, int count, const char **options) { return 0; }
int hiprtcGetProgramLogSize(char *program, size_t *size) { return *size = 0, 0; }
int hiprtcGetProgramLog(char *program, char *log) { return 0; }
int hiprtcGetCodeSize(char *program, size_t *size) { return *size = strlen(program) + 1, 0; }
int hiprtcGetCode(char *program, char *code) { return strcpy(code, program), 0; }
int hiprtcDestroyProgram(char **program) { return free(*program), 0; }
#else
#define DRIVER(cuda, hip) cuda

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  return *value = attribute == 75 ? 8 : 6, attribute == 75 || attribute == 76 ? refusal() : 1;
}
#endif

int DRIVER(cuModuleLoadData, hipModuleLoadData)(void **module, const void *code) { return stand_in_load_module(module, code); }

int DRIVER(cuModuleGetFunction, hipModuleGetFunction)(void **function, void *module, const char *name) {
  return stand_in_get_function(function, module, name);
}

int DRIVER(cuLaunchKernel, hipModuleLaunchKernel)(void *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                                                  unsigned threads_y, unsigned threads_z, unsigned shared, void *stream, void **arguments,
                                                  void **extra) {
  if (blocks_y * blocks_z * threads_y * threads_z != 1 || shared || extra) return 1;
  return stand_in_launch(function, blocks_x, threads_x, stream, arguments[0]);
}
