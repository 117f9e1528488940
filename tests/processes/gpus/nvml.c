// A stand-in for libnvidia-ml.so.1. Every call reads the file that NVML_MACHINE names afresh.
//
// A line is `driver` or `card N`, settings as `key=value`, and a space. An index is a place among the
// cards, and a UUID is made from N. `name` and `version` take the rest of their line.
//
//   driver  init, count: the error that the call returns; hang: both block; version;
//           serial: UUIDs have their real length, and begin with this number; bare: they lack `GPU-`
//   card    name; gib; minor; bus: on PCI, by default N + 1; lost: no handle either; error: what queries return; hang: queries block;
//           plain: every optional query is unsupported; ecc, retiring, remapping, unmappable, recovery;
//           xid: raised once in each probe; mig: MIG is on; slots: a mask of those with an instance;
//           fabric: cards with the same one are NVLink peers; unplugged: its links are down;
//           busy: percent; used: MiB; undivided: it has no utilisation by process;
//           computing, drawing, mps: processes, as PID:PERCENT:MIB between commas, on a split card in slot 0
//
// Each count of the cards adds a byte to the file NVML_ROUNDS, so that a test can wait for probes.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10 };
enum { NO_FUNCTION = 13, LOST = 15 };
enum { LINE = 256, DRIVER = -1, SLOTS = 7, XID_EVENT = 8, NVLINK_CAPABILITY = 2, SAMPLE_ROOM = 100 };

// A handle is 16 * (N + 1), and one more than its slot on top of that for an instance.
typedef uintptr_t handle;
static int card(handle h) { return h / 16 - 1; }
static int slot(handle h) { return (int)(h % 16) - 1; }

static int find(int n, char *line) {
    char start[32] = "driver ";
    if (n != DRIVER) sprintf(start, "card %d ", n);
    FILE *file = fopen(getenv("NVML_MACHINE"), "r");
    int found = 0;
    while (!found && fgets(line, LINE, file)) found = !strncmp(line, start, strlen(start));
    fclose(file);
    return found;
}

static const char *text(int n, const char *key, char *line) {
    char wanted[32];
    sprintf(wanted, " %s=", key);
    char *at = find(n, line) ? strstr(line, wanted) : NULL;
    if (at) line[strcspn(line, "\n") - 1] = 0;
    return at ? at + strlen(wanted) : NULL;
}

static long setting(int n, const char *key) {
    char line[LINE];
    const char *value = text(n, key, line);
    return value ? strtol(value, NULL, 0) : 0;
}

static void stall(int n) {
    while (setting(n, "hang")) usleep(10000);
}

static int query(handle h) {
    char line[LINE];
    stall(card(h));
    return !find(card(h), line) || setting(card(h), "lost") ? LOST : setting(card(h), "error");
}

static int optional(handle h) {
    int error = query(h);
    return error ? error : setting(card(h), "plain") ? UNSUPPORTED : OK;
}

// Gives the number of cards, and puts the N of the one at `index` in `n`.
static unsigned list(unsigned index, int *n) {
    char line[LINE];
    unsigned count = 0;
    FILE *file = fopen(getenv("NVML_MACHINE"), "r");
    for (int each; fgets(line, LINE, file);)
        if (sscanf(line, "card %d", &each) == 1 && count++ == index) *n = each;
    fclose(file);
    return count;
}

static void count_round(void) {
    FILE *file = fopen(getenv("NVML_ROUNDS"), "a");
    fputc('.', file);
    fclose(file);
}

int nvmlInit_v2(void) {
    stall(DRIVER);
    int error = setting(DRIVER, "init");
    if (error) count_round();
    return error;
}

int nvmlShutdown(void) { return OK; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    char line[LINE];
    const char *given = text(DRIVER, "version", line);
    snprintf(version, size, "%s", given ? given : "580.82.07");
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    int first;
    stall(DRIVER);
    count_round();
    *count = list(0, &first);
    return setting(DRIVER, "count");
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *h) {
    int n;
    if (index >= list(index, &n)) return INVALID;
    *h = 16 * (n + 1);
    return setting(n, "lost") ? LOST : OK;
}

int nvmlDeviceGetUUID(handle h, char *uuid, unsigned size) {
    long serial = setting(DRIVER, "serial");
    const char *kind = slot(h) >= 0 ? "MIG-" : setting(DRIVER, "bare") ? "" : "GPU-";
    if (serial) snprintf(uuid, size, "%s%08lx-5f2c-77aa-%04x-%012x", kind, serial, slot(h) + 1, card(h));
    else if (slot(h) < 0) snprintf(uuid, size, "GPU-ab%d-5f2c", card(h));
    else snprintf(uuid, size, "MIG-cd%d%d-77aa", card(h), slot(h));
    return OK;
}

int nvmlDeviceGetName(handle h, char *name, unsigned size) {
    char line[LINE];
    const char *product = text(card(h), "name", line);
    snprintf(name, size, "%s%s", product ? product : "NVIDIA A100-SXM4-80GB", slot(h) < 0 ? "" : " MIG 1g.10gb");
    return query(h);
}

struct pci { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; };

int nvmlDeviceGetPciInfo_v3(handle h, struct pci *pci) {
    long bus = setting(card(h), "bus");
    *pci = (struct pci){.bus = bus ? bus : card(h) + 1};
    return optional(h);
}

struct memory { unsigned version; uint64_t total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo_v2(handle h, struct memory *memory) {
    if (memory->version != (sizeof *memory | 2 << 24)) return NO_FUNCTION;
    uint64_t gib = slot(h) < 0 ? setting(card(h), "gib") : 10;
    memory->total = (gib ? gib : 80) << 30;
    memory->used = setting(card(h), "used") << 20;
    // A split card tells its memory only to root.
    return slot(h) < 0 && setting(card(h), "mig") ? NO_PERMISSION : query(h);
}

int nvmlDeviceGetUtilizationRates(handle h, unsigned rates[2]) {
    rates[0] = setting(card(h), "busy");
    return setting(card(h), "mig") ? UNSUPPORTED : optional(h);
}

struct client { unsigned pid, percent, mib; };

static unsigned clients(handle h, const char *key, struct client *found) {
    char line[LINE];
    unsigned count = 0;
    const char *at = slot(h) <= 0 ? text(card(h), key, line) : NULL;
    for (int length; at && sscanf(at, "%u:%u:%u%n", &found->pid, &found->percent, &found->mib, &length) == 3;) {
        at = at[length] == ',' ? at + length + 1 : NULL;
        found++, count++;
    }
    return count;
}

struct process { unsigned pid; uint64_t memory; unsigned gpu_instance, compute_instance; };

static int processes(handle h, const char *key, unsigned *count, struct process *list) {
    struct client found[LINE];
    unsigned room = *count;
    *count = clients(h, key, found);
    if (*count > room) return TOO_SMALL;
    for (unsigned i = 0; i < *count; i++) list[i] = (struct process){found[i].pid, (uint64_t)found[i].mib << 20, -1, -1};
    return optional(h);
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle h, unsigned *count, struct process *list) {
    return processes(h, "computing", count, list);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(handle h, unsigned *count, struct process *list) {
    return processes(h, "drawing", count, list);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(handle h, unsigned *count, struct process *list) {
    return processes(h, "mps", count, list);
}

struct utilisation { unsigned pid; uint64_t time; unsigned sm, memory, encoder, decoder; };

// Idle processes are left out, and to have none is an error. It asks for more room than it fills.
int nvmlDeviceGetProcessUtilization(handle h, struct utilisation *samples, unsigned *count, uint64_t since) {
    struct client found[LINE];
    unsigned listed = clients(h, "computing", found), room = *count;
    if (setting(card(h), "undivided") || setting(card(h), "mig")) return UNSUPPORTED;
    *count = SAMPLE_ROOM;
    if (!samples || room < SAMPLE_ROOM) return TOO_SMALL;
    *count = 0;
    for (struct client *c = found; c < found + listed; c++)
        if (c->percent) samples[(*count)++] = (struct utilisation){c->pid, since + 1, c->percent, 0, 0, 0};
    return *count ? query(h) : NOT_FOUND;
}

int nvmlDeviceGetMigMode(handle h, unsigned *current, unsigned *pending) {
    *current = *pending = setting(card(h), "mig");
    return optional(h);
}

int nvmlDeviceGetMaxMigDeviceCount(handle h, unsigned *count) {
    *count = setting(card(h), "mig") ? SLOTS : 0;
    return query(h);
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle h, unsigned index, handle *instance) {
    *instance = h + index + 1;
    return setting(card(h), "slots") >> index & 1 ? query(h) : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(handle h, unsigned *id) {
    *id = slot(h) + 1;
    return query(h);
}

int nvmlDeviceGetComputeInstanceId(handle h, unsigned *id) {
    *id = 0;
    return query(h);
}

int nvmlDeviceGetMinorNumber(handle h, unsigned *minor) {
    *minor = setting(card(h), "minor");
    return optional(h);
}

int nvmlDeviceGetTotalEccErrors(handle h, int uncorrected, int aggregate, uint64_t *count) {
    // Corrected errors and those from before the last reset are there, and are no fault.
    *count = uncorrected && !aggregate ? setting(card(h), "ecc") : 5;
    return optional(h);
}

int nvmlDeviceGetRetiredPagesPendingStatus(handle h, int *pending) {
    *pending = setting(card(h), "retiring");
    return optional(h);
}

struct field { unsigned id, scope; int64_t time, latency; int type, error; uint64_t value; };

int nvmlDeviceGetFieldValues(handle h, int count, struct field *fields) {
    for (struct field *f = fields; f < fields + count; f++) {
        const char *key = f->id == 144 ? "remapping" : f->id == 145 ? "unmappable" : f->id == 230 ? "recovery" : NULL;
        f->type = 3; // unsigned long long
        f->error = key ? optional(h) : UNSUPPORTED;
        // The value of a field that failed is undefined.
        f->value = f->error ? 1 : setting(card(h), key);
    }
    return query(h);
}

int nvmlDeviceGetNvLinkState(handle h, unsigned link, int *active) {
    *active = link > 0 && !setting(card(h), "unplugged");
    return !setting(card(h), "fabric") ? UNSUPPORTED : link < 12 ? query(h) : INVALID;
}

int nvmlDeviceGetP2PStatus(handle a, handle b, int capability, int *status) {
    int apart = setting(card(a), "fabric") != setting(card(b), "fabric");
    *status = capability == NVLINK_CAPABILITY && apart ? 5 : 0; // not supported, or OK
    return query(a);
}

struct set { handle device; int raised; };
struct event { handle device; uint64_t type, data; unsigned gpu_instance, compute_instance; };

int nvmlEventSetCreate(struct set **set) {
    *set = calloc(1, sizeof **set);
    return OK;
}

int nvmlEventSetFree(struct set *set) {
    free(set);
    return OK;
}

int nvmlDeviceRegisterEvents(handle h, uint64_t types, struct set *set) {
    set->device = h;
    return types == XID_EVENT ? optional(h) : UNSUPPORTED;
}

int nvmlEventSetWait_v2(struct set *set, struct event *event, unsigned timeout_ms) {
    (void)timeout_ms;
    *event = (struct event){set->device, XID_EVENT, setting(card(set->device), "xid"), -1, -1};
    set->raised = event->data && !set->raised;
    return set->raised ? OK : TIMEOUT;
}
