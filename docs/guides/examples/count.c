/* Gives libwords a million words, of which 20,000 are different. */
long count_word(const char *word);

int main(void) {
  for (unsigned i = 0; i < 1000000; i++) {
    char word[5] = {0};
    for (unsigned place = 0, rest = i % 20000; place < 4; place++, rest /= 26)
      word[place] = 'a' + rest % 26;
    count_word(word);
  }
}
