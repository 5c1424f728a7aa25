/* What the packaged judges do not ask of an MPI library: `mpi_cases CASE [NUMBER]`. Each case
 * checks its own results, and aborts the job if one is wrong. */
#if __has_include(<mpi.h>)
#include <mpi.h>
#else
#include <openmpi/mpi.h>
#endif
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, ranks;

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "rank %d: %s\n", rank, what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static uint64_t* make_words(size_t count, uint64_t seed) {
  uint64_t* words = malloc(count * sizeof *words);
  require(words != NULL, "out of memory");
  for (size_t i = 0; i < count; ++i) words[i] = seed * 0x9e3779b97f4a7c15 + i;
  return words;
}

static void check_words(const uint64_t* words, size_t count, uint64_t seed, size_t first) {
  for (size_t i = 0; i < count; ++i)
    require(words[i] == seed * 0x9e3779b97f4a7c15 + first + i, "a word is wrong");
}

/* Rank 0 sends `count` messages of `size` words, and then the one that rank 1 takes first. */
static void ahead(int count, int size) {
  uint64_t* words = make_words((size_t)size + count, rank);
  if (rank == 0) {
    MPI_Request* requests = calloc(count, sizeof(MPI_Request));
    for (int i = 0; i < count; ++i)
      MPI_Isend(words + i, size, MPI_UINT64_T, 1, 1, MPI_COMM_WORLD, &requests[i]);
    MPI_Send(NULL, 0, MPI_BYTE, 1, 2, MPI_COMM_WORLD);
    for (int i = 0; i < count; ++i) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    free(requests);
  } else if (rank == 1) {
    MPI_Message message;
    MPI_Mprobe(0, 2, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(NULL, 0, MPI_BYTE, &message, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; ++i) {
      MPI_Recv(words, size, MPI_UINT64_T, 0, MPI_ANY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      check_words(words, size, 0, i);
    }
  }
  free(words);
}

/* Rank 1 makes no call for that long, while the others wait for it. */
static void away(int seconds) {
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 1) sleep(seconds);
  ahead(1, 1 << 20);
}

static void cancel(void) {
  MPI_Request request;
  MPI_Status status;
  int cancelled = 0;
  MPI_Irecv(NULL, 0, MPI_BYTE, (rank + 1) % ranks, 3, MPI_COMM_WORLD, &request);
  MPI_Cancel(&request);
  MPI_Wait(&request, &status);
  MPI_Test_cancelled(&status, &cancelled);
  require(cancelled, "the receive was not cancelled");
}

/* Each rank puts into the next one's window, and gets that back. */
static void window(int size) {
  uint64_t* own = make_words(size, rank);
  uint64_t* shown = make_words(size, ranks);
  const int next = (rank + 1) % ranks;
  MPI_Win handle;
  MPI_Win_create(shown, size * (MPI_Aint)sizeof *own, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &handle);
  MPI_Win_fence(0, handle);
  MPI_Put(own, size, MPI_UINT64_T, next, 0, size, MPI_UINT64_T, handle);
  MPI_Win_fence(0, handle);
  check_words(shown, size, (rank + ranks - 1) % ranks, 0);
  memset(own, 0, size * sizeof *own);
  MPI_Get(own, size, MPI_UINT64_T, next, 0, size, MPI_UINT64_T, handle);
  MPI_Win_fence(0, handle);
  check_words(own, size, rank, 0);
  MPI_Win_free(&handle);
  free(own);
  free(shown);
}

static long resident_kib(void) {
  char line[128];
  long kib = 0;
  FILE* status = fopen("/proc/self/status", "r");
  require(status != NULL, "there is no /proc");
  while (fgets(line, sizeof line, status) != NULL) {
    if (strncmp(line, "VmRSS:", 6) == 0) kib = strtol(line + 6, NULL, 10);
  }
  fclose(status);
  return kib;
}

/* Every rank sends `count` messages of each of several sizes to every other, before any is
 * received. Prints the mean resident memory of a rank before that, and three seconds after it. */
static void burst(int count) {
  enum { kSizes = 5, kLargest = 1 << 15 };
  static const int sizes[kSizes] = {8, 128, 1024, 8192, kLargest};
  uint64_t* sent = make_words(kLargest, rank);
  uint64_t* got = make_words(kLargest, rank);
  MPI_Request* requests = calloc((size_t)count * kSizes * ranks, sizeof(MPI_Request));
  long kib[2] = {resident_kib()};
  int started = 0;
  for (int i = 0; i < count * kSizes; ++i) {
    for (int step = 1; step < ranks; ++step) {
      MPI_Isend(sent, sizes[i % kSizes], MPI_UINT64_T, (rank + step) % ranks, 1, MPI_COMM_WORLD,
                &requests[started++]);
    }
  }
  MPI_Barrier(MPI_COMM_WORLD);
  for (int i = 0; i < started; ++i) {
    MPI_Status status;
    int size = 0;
    MPI_Recv(got, kLargest, MPI_UINT64_T, MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &status);
    MPI_Get_count(&status, MPI_UINT64_T, &size);
    check_words(got, size, status.MPI_SOURCE, 0);
  }
  for (int i = 0; i < started; ++i) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
  MPI_Barrier(MPI_COMM_WORLD);
  sleep(3);
  kib[1] = resident_kib();
  MPI_Allreduce(MPI_IN_PLACE, kib, 2, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  if (rank == 0) printf("resident KiB: %ld %ld\n", kib[0] / ranks, kib[1] / ranks);
  free(requests);
  free(got);
  free(sent);
}

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const char* name = count > 1 ? arguments[1] : "";
  const int number = count > 2 ? (int)strtol(arguments[2], NULL, 10) : 1;
  require(ranks > 1 && number > 0, "this needs two ranks or more, and a positive number");
  if (strcmp(name, "large-ahead") == 0) {
    ahead(number, 1 << 17);
  } else if (strcmp(name, "small-ahead") == 0) {
    ahead(number, 32);
  } else if (strcmp(name, "mebibytes") == 0) {
    ahead(1, number << 17);
  } else if (strcmp(name, "away") == 0) {
    away(number);
  } else if (strcmp(name, "cancel") == 0) {
    cancel();
  } else if (strcmp(name, "window") == 0) {
    window(number);
  } else {
    require(strcmp(name, "burst") == 0, "there is no such case");
    burst(number);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  return MPI_Finalize();
}
