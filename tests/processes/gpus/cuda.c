// A stand-in for libcuda.so.1, for the machine of two cards that `script.rs` describes.
//
// It heeds CUDA_VISIBLE_DEVICES with one entry. Its second card is the faster, and so comes first unless
// CUDA_DEVICE_ORDER says otherwise. A context shows in the file NVML_MACHINE, as a busy process.
// NVML_SERIAL is the first part of the UUIDs.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NO_DEVICE = 100, CARDS = 2 };

static int card;

static void show(int busy) {
    char next[4096];
    snprintf(next, sizeof next, "%s.next", getenv("NVML_MACHINE"));
    FILE *file = fopen(next, "w");
    fprintf(file, "driver serial=%s \n", getenv("NVML_SERIAL"));
    for (int each = 0; each < CARDS; each++)
        if (busy && each == card) fprintf(file, "card %d busy=99 used=300 computing=%d:99:300 \n", each, getpid());
        else fprintf(file, "card %d \n", each);
    fclose(file);
    rename(next, getenv("NVML_MACHINE"));
}

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES"), *order = getenv("CUDA_DEVICE_ORDER");
    if (!visible || !*visible) return NO_DEVICE;
    card = visible[strlen(visible) - 1] - '0';
    if (strlen(visible) == 1 && !(order && !strcmp(order, "PCI_BUS_ID"))) card = CARDS - 1 - card;
    return OK;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return OK;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    uint32_t serial = strtoul(getenv("NVML_SERIAL"), NULL, 10);
    unsigned char bytes[16] = {serial >> 24, serial >> 16, serial >> 8, serial, 0x5f, 0x2c, 0x77, 0xaa, [15] = card};
    memcpy(uuid, bytes, sizeof bytes);
    return OK;
}

int cuCtxCreate_v2(void **context, unsigned flags, int device) {
    show(1);
    return OK;
}

int cuCtxDestroy_v2(void *context) {
    show(0);
    return OK;
}

int cuCtxSynchronize(void) { return usleep(10000); }
int cuMemAlloc_v2() { return OK; }
int cuModuleLoadData() { return OK; }
int cuModuleGetFunction() { return OK; }
int cuLaunchKernel() { return OK; }
