# Builds the plain C example against an installed peal:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(peal_examples C)

find_package(peal 0.1 REQUIRED)

add_executable(host_ranks host_ranks.c)
target_link_libraries(host_ranks PRIVATE peal::peal)

add_executable(host_ranks_static host_ranks.c)
target_link_libraries(host_ranks_static PRIVATE peal::peal_static)
