/* Ends the program if a call to peal fails, and says which and why. */
#pragma once
#include <peal.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call)                                                                                                    \
    do {                                                                                                               \
        if ((call) != PEAL_OK) {                                                                                       \
            fprintf(stderr, "%s: %s\n", #call, peal_last_error());                                                     \
            exit(1);                                                                                                   \
        }                                                                                                              \
    } while (0)
