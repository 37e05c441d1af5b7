/* A library that counts words. With -DFIXED its hash spreads words over the whole table.
   With -DFOLD_CASE it ignores case, at a small cost. */
#include <stdlib.h>
#include <string.h>

#define BUCKETS 65536

struct entry {
  struct entry *next;
  long count;
  char word[16];
};

static struct entry *table[BUCKETS];

__attribute__((noipa)) static unsigned hash_word(const char *word) {
  unsigned hash = 0;
  for (; *word; word++) {
    unsigned letter = *word;
#ifdef FOLD_CASE
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
#endif
#ifdef FIXED
    hash = 31 * hash + letter;
#else
    hash += letter;
#endif
  }
  return hash % BUCKETS;
}

__attribute__((noipa)) static struct entry *find_entry(struct entry *entry, const char *word) {
  while (entry && strcmp(entry->word, word))
    entry = entry->next;
  return entry;
}

long count_word(const char *word) {
  struct entry **bucket = &table[hash_word(word)];
  struct entry *entry = find_entry(*bucket, word);
  if (!entry) {
    entry = calloc(1, sizeof *entry);
    strncpy(entry->word, word, sizeof entry->word - 1);
    entry->next = *bucket;
    *bucket = entry;
  }
  return ++entry->count;
}
