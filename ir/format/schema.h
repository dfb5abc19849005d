/* A JSON Schema of the graph format, for editors, made from the op table. */
#ifndef TCC_IR_SCHEMA_H
#define TCC_IR_SCHEMA_H

#include "lib/text.h"

void print_schema(Text *out);

#endif
