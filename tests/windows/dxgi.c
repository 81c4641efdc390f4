/* Stands in for dxgi.dll: an integrated Radeon that drives the display, an RX 6800 XT, and Windows' software renderer.
   DRIVER_SERIES is the first part of their driver's version. */
#define INITGUID
#include <dxgi1_4.h>
#include <stdlib.h>

#define MIB (1024ULL * 1024)

typedef struct {
  IDXGIAdapter3 interface_;
  DXGI_ADAPTER_DESC1 description;
  UINT64 budget;
} Adapter;

static ULONG count_reference(void *self) { return 1; }
static HRESULT cast(void *self, REFIID id, void **result) { return *result = self, S_OK; }
static HRESULT describe(Adapter *self, DXGI_ADAPTER_DESC1 *description) { return *description = self->description, S_OK; }

static HRESULT query_memory(Adapter *self, UINT node, DXGI_MEMORY_SEGMENT_GROUP group, DXGI_QUERY_VIDEO_MEMORY_INFO *memory) {
  return memory->Budget = group == DXGI_MEMORY_SEGMENT_GROUP_LOCAL ? self->budget : 32000 * MIB, S_OK;
}

static HRESULT driver_version(Adapter *self, REFGUID id, LARGE_INTEGER *version) {
  version->QuadPart = atoll(getenv("DRIVER_SERIES")) << 48 | 21025 << 16 | 7;
  return IsEqualGUID(id, &IID_IDXGIDevice) ? S_OK : DXGI_ERROR_UNSUPPORTED;
}

#define UNKNOWN .QueryInterface = (void *)cast, .AddRef = (void *)count_reference, .Release = (void *)count_reference

static IDXGIAdapter3Vtbl methods = {
    UNKNOWN, .GetDesc1 = (void *)describe, .QueryVideoMemoryInfo = (void *)query_memory, .CheckInterfaceSupport = (void *)driver_version};

static Adapter adapters[] = {
    {{&methods}, {L"AMD Radeon(TM) Graphics", 0x1002, 0x164E, 0, 0, 512 * MIB, 0, 32000 * MIB}, 30000 * MIB},
    {{&methods}, {L"AMD Radeon RX 6800 XT", 0x1002, 0x73BF, 0, 0, 16384 * MIB, 0, 32000 * MIB}, 12288 * MIB},
    {{&methods}, {L"Microsoft Basic Render Driver", 0x1414, 0x8C, 0, 0, 0, 0, 32000 * MIB}, 30000 * MIB},
};

static HRESULT enumerate(void *self, UINT index, Adapter **adapter) {
  return index < ARRAYSIZE(adapters) ? (*adapter = &adapters[index], S_OK) : DXGI_ERROR_NOT_FOUND;
}

static IDXGIFactory1Vtbl factory_methods = {UNKNOWN, .EnumAdapters1 = (void *)enumerate};
static IDXGIFactory1 factory = {&factory_methods};

HRESULT WINAPI CreateDXGIFactory1(REFIID id, void **result) { return *result = &factory, S_OK; }
