/* A stand-in for libnvidia-ml.so.1. Its state is one small file per value under $NVML_SIMULATOR,
 * so that it is shared between processes and survives their deaths.
 *
 *   count                    how many GPUs; none means that no driver is loaded
 *   N/<value>                a GPU's settings and readings
 *   N/fail.<function>        that function returns the error in this file
 *   N/instance               N is a MIG instance of GPU 0, found by the UUID MIG-N alone
 *   N/lost                   every call on the GPU fails
 *   N/hang.<function>        that function, once it has made its change, waits until the file is gone
 *   N/name                   the model's name, if it is not to be guessed from the other values
 *   N/processes              lines of a pid and its bytes, -1 for unknown; N/pid and N/pid_memory give one more
 *   N/utilisation            the true load; after each write it is reported only N/lag_ms later
 *   N/sinks_when_idle        with no load the clock falls to its lowest step, and the idle bit is set
 *   N/boosts                 an unlocked clock is the highest step
 *   N/capped_clock           the highest clock under load; the power cap's bit says so, unless N/cap_is_silent
 *   N/energy_step_ms         the energy counter follows N/power, in steps this far apart
 *   N/unloads                without persistence mode, the lock is gone by the time the next process starts NVML
 *   N/samples                how often the temperature was read, which is once in each of a case's samples
 *   no_app_clocks            every call about application clocks is deprecated
 *   no_permission            setters fail, unless the stand-in sudo has set NVML_SIMULATOR_ROOT
 *   setter_microseconds      how long a setter takes
 *
 * With -DOLD_DRIVER the newer symbols are missing.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { OK, INVALID = 2, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, LOST = 15, DEPRECATED = 26 };
enum { IDLE_BIT = 1, POWER_CAP_BIT = 4, MOST_PROCESSES = 16 };
enum { MEMORY_CLOCK = 2, LOWEST = 210, STEP = 15, MACHINE = -1 };
typedef void *Device;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; } Process;
static const unsigned long long TOTAL = 80ULL << 30, RESERVED = 600ULL << 20;

#define GPU ((int)(intptr_t)device - 1)
#define QUERY do { int error = fault(GPU, __func__); if (error) return error; } while (0)
#define SETTER do { QUERY; if (get(MACHINE, "no_permission") && !getenv("NVML_SIMULATOR_ROOT")) return NO_PERMISSION; } while (0)
#define READING(function, type, value) int function(Device device, type *out) { QUERY; *out = get(GPU, value); return OK; }

static char *path_of(char *path, int gpu, const char *prefix, const char *name) {
    const char *root = getenv("NVML_SIMULATOR");
    if (gpu == MACHINE) sprintf(path, "%s/%s%s", root, prefix, name);
    else sprintf(path, "%s/%d/%s%s", root, gpu, prefix, name);
    return path;
}

static long long number_in(const char *path) {
    long long value = 0;
    FILE *file = fopen(path, "r");
    if (file && fscanf(file, "%lld", &value) != 1) value = 0;
    if (file) fclose(file);
    return value;
}

static long long get(int gpu, const char *name) {
    char path[4096];
    return number_in(path_of(path, gpu, "", name));
}

static void put(int gpu, const char *name, long long value) {
    char path[4096], fresh[4096];
    FILE *file = fopen(path_of(fresh, gpu, ".", name), "w");
    fprintf(file, "%lld", value);
    fclose(file);
    rename(fresh, path_of(path, gpu, "", name));
}

static int fault(int gpu, const char *function) {
    char path[4096];
    if (get(MACHINE, "no_app_clocks") && strstr(function, "ApplicationsClock")) return DEPRECATED;
    return get(gpu, "lost") ? LOST : (int)number_in(path_of(path, gpu, "fail.", function));
}

static int changed(int gpu, const char *function) {
    char path[4096];
    put(gpu, "changes", get(gpu, "changes") + 1);
    usleep(get(MACHINE, "setter_microseconds"));
    for (int waited = 0; waited < 3000 && access(path_of(path, gpu, "hang.", function), F_OK) == 0; waited++) usleep(10000);
    return OK;
}

static int is_step(int gpu, unsigned clock) {
    return clock >= LOWEST && clock <= get(gpu, "max_clock") && (clock - LOWEST) % STEP == 0;
}

static long long milliseconds(struct timespec time) { return time.tv_sec * 1000LL + time.tv_nsec / 1000000; }

static long long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return milliseconds(now);
}

static int is_idle(int gpu) { return get(gpu, "sinks_when_idle") && !get(gpu, "utilisation"); }

static unsigned wanted_clock(int gpu) { return get(gpu, get(gpu, "locked") ? "locked" : get(gpu, "boosts") ? "max_clock" : "app_clock"); }

static int is_capped(int gpu) { return get(gpu, "utilisation") && get(gpu, "capped_clock") && get(gpu, "capped_clock") < wanted_clock(gpu); }

static unsigned long long reasons_of(int gpu) {
    return get(gpu, "reasons") | (is_idle(gpu) ? IDLE_BIT : 0) | (is_capped(gpu) && !get(gpu, "cap_is_silent") ? POWER_CAP_BIT : 0);
}

static void uuid_of(int gpu, char *uuid) { sprintf(uuid, "GPU-%08d-5151-5151-5151-515151515151", gpu); }

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    for (int gpu = 0; gpu < get(MACHINE, "count"); gpu++)
        if (get(gpu, "unloads") && !get(gpu, "persistence")) put(gpu, "locked", 0);
    return get(MACHINE, "count") ? OK : NO_DRIVER;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return error == 26 ? "Deprecated" : "Simulated error"; }
int nvmlSimulatorIsLoaded(void) { return 5151; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "%lld.0", get(MACHINE, "driver")); return OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = get(MACHINE, "driver") >= 580 ? 13000 : 12040; return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = get(MACHINE, "count"); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) { *device = (Device)(intptr_t)(index + 1); return fault(index, __func__); }
int nvmlDeviceGetUUID(Device device, char *uuid, unsigned size) { (void)size; QUERY; uuid_of(GPU, uuid); return OK; }

int nvmlDeviceGetHandleByUUID(const char *wanted, Device *device) {
    char uuid[96];
    int instance;
    if (sscanf(wanted, "MIG-%d", &instance) == 1 && get(instance, "instance")) return nvmlDeviceGetHandleByIndex_v2(instance, device);
    for (int gpu = 0; gpu < get(MACHINE, "count"); gpu++) {
        uuid_of(gpu, uuid);
        if (strcmp(uuid, wanted) == 0) return nvmlDeviceGetHandleByIndex_v2(gpu, device);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetName(Device device, char *name, unsigned size) {
    QUERY;
    char path[4096];
    FILE *file = fopen(path_of(path, GPU, "", "name"), "r");
    int is_given = file && fgets(name, size, file);
    if (file) fclose(file);
    if (!is_given) snprintf(name, size, "Simulated %s", get(GPU, "capability") == 75 ? "T4" : get(GPU, "max_clock") > 1410 ? "H100" : "A100");
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(Device device, int *major, int *minor) {
    QUERY;
    *major = get(GPU, "capability") / 10;
    *minor = get(GPU, "capability") % 10;
    return OK;
}

READING(nvmlDeviceGetPersistenceMode, unsigned, "persistence")
READING(nvmlDeviceGetPowerManagementLimit, unsigned, "power_limit")
READING(nvmlDeviceGetPowerUsage, unsigned, "power")

int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, unsigned long long *out) { QUERY; *out = reasons_of(GPU); return OK; }

int nvmlDeviceGetTotalEnergyConsumption(Device device, unsigned long long *out) {
    QUERY;
    long long step = get(GPU, "energy_step_ms");
    *out = get(GPU, "energy") + (step ? now_ms() / step * step * get(GPU, "power") / 1000 : 0);
    return OK;
}

int nvmlDeviceGetUtilizationRates(Device device, unsigned *out) {
    QUERY;
    char path[4096];
    struct stat file;
    *out = get(GPU, "utilisation");
    if (get(GPU, "lag_ms") && !stat(path_of(path, GPU, "", "utilisation"), &file) && now_ms() - milliseconds(file.st_mtim) < get(GPU, "lag_ms"))
        *out = *out ? 0 : 100;
    return OK;
}

int nvmlDeviceGetTemperature(Device device, unsigned sensor, unsigned *out) {
    (void)sensor;
    put(GPU, "samples", get(GPU, "samples") + 1);
    QUERY;
    *out = get(GPU, "temperature");
    return OK;
}

int nvmlDeviceGetMaxClockInfo(Device device, unsigned kind, unsigned *out) { QUERY; *out = kind == MEMORY_CLOCK ? 1215 : get(GPU, "max_clock"); return OK; }
int nvmlDeviceGetApplicationsClock(Device device, unsigned kind, unsigned *out) { QUERY; *out = kind == MEMORY_CLOCK ? 1215 : get(GPU, "app_clock"); return OK; }
int nvmlDeviceGetDefaultApplicationsClock(Device device, unsigned kind, unsigned *out) { QUERY; *out = kind == MEMORY_CLOCK ? 1215 : get(GPU, "default_clock"); return OK; }
int nvmlDeviceGetPowerManagementLimitConstraints(Device device, unsigned *low, unsigned *high) { QUERY; *low = 100000; *high = 400000; return OK; }

int nvmlDeviceGetClockInfo(Device device, unsigned kind, unsigned *out) {
    QUERY;
    *out = kind == MEMORY_CLOCK ? 1215 : is_idle(GPU) ? LOWEST : is_capped(GPU) ? get(GPU, "capped_clock") : wanted_clock(GPU);
    return OK;
}

int nvmlDeviceGetSupportedMemoryClocks(Device device, unsigned *count, unsigned *clocks) {
    QUERY;
    *count = 1;
    if (!clocks) return TOO_SMALL;
    *clocks = 1215;
    return OK;
}

int nvmlDeviceGetSupportedGraphicsClocks(Device device, unsigned memory, unsigned *count, unsigned *clocks) {
    QUERY;
    if (memory != 1215) return NOT_FOUND;
    *count = (get(GPU, "max_clock") - LOWEST) / STEP + 1;
    for (unsigned step = 0; clocks && step < *count; step++) clocks[step] = get(GPU, "max_clock") - step * STEP;
    return clocks ? OK : TOO_SMALL;
}

int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    QUERY;
    unsigned long long used = get(GPU, "memory") + RESERVED;
    *memory = (Memory){TOTAL, TOTAL - used, used};
    return OK;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetCurrentClocksEventReasons(Device device, unsigned long long *out) { QUERY; *out = reasons_of(GPU); return OK; }

int nvmlDeviceGetMemoryInfo_v2(Device device, MemoryV2 *memory) {
    QUERY;
    unsigned long long used = get(GPU, "memory");
    *memory = (MemoryV2){memory->version, TOTAL, RESERVED, TOTAL - RESERVED - used, used};
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    QUERY;
    char path[4096];
    Process found[MOST_PROCESSES] = {{get(GPU, "pid"), get(GPU, "pid_memory"), 0, 0}};
    unsigned room = processes ? *count : 0;
    long long bytes;
    *count = found[0].pid != 0;
    FILE *file = fopen(path_of(path, GPU, "", "processes"), "r");
    while (file && *count < MOST_PROCESSES && fscanf(file, "%u %lld", &found[*count].pid, &bytes) == 2) found[(*count)++].memory = bytes;
    if (file) fclose(file);
    if (*count > room) return TOO_SMALL;
    if (*count) memcpy(processes, found, *count * sizeof(Process));
    return OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    QUERY;
    *count = get(GPU, "desktop_memory") != 0;
    if (*count && !processes) return TOO_SMALL;
    if (*count) *processes = (Process){1, get(GPU, "desktop_memory"), 0, 0};
    return OK;
}

int nvmlDeviceGetMigMode(Device device, unsigned *now, unsigned *pending) { QUERY; *now = *pending = get(GPU, "mig"); return OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device device, Device *card) { QUERY; return nvmlDeviceGetHandleByIndex_v2(0, card); }
#endif

int nvmlDeviceSetPersistenceMode(Device device, unsigned mode) { SETTER; put(GPU, "persistence", mode); return changed(GPU, __func__); }
int nvmlDeviceResetGpuLockedClocks(Device device) { SETTER; put(GPU, "locked", 0); return changed(GPU, __func__); }
int nvmlDeviceResetApplicationsClocks(Device device) { SETTER; put(GPU, "app_clock", get(GPU, "default_clock")); return changed(GPU, __func__); }

int nvmlDeviceSetPowerManagementLimit(Device device, unsigned limit) {
    SETTER;
    if (limit < 100000 || limit > 400000) return INVALID;
    put(GPU, "power_limit", limit);
    return changed(GPU, __func__);
}

int nvmlDeviceSetGpuLockedClocks(Device device, unsigned low, unsigned high) {
    SETTER;
    if (low != high) return INVALID;
    put(GPU, "locked", high);
    return changed(GPU, __func__);
}

int nvmlDeviceSetApplicationsClocks(Device device, unsigned memory, unsigned clock) {
    SETTER;
    if (memory != 1215 || !is_step(GPU, clock)) return INVALID;
    put(GPU, "app_clock", clock);
    return changed(GPU, __func__);
}
