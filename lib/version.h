#ifndef TCC_LIB_VERSION_H
#define TCC_LIB_VERSION_H

#define TCC_VERSION "0.2.0"

#endif
