#include <moefuse/moefuse.h>

int main(void) { return moefuse_struct_size("moefuse_mlp") == sizeof(moefuse_mlp) ? 0 : 1; }
