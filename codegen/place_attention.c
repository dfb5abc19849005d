#include "codegen/place.h"
void place_attention(Plan *plan, int node) { (void)plan, (void)node; }
