// cuDNN can only add the weights' gradient to what is there.
KERNEL(256) clear(u64 *words, u64 count) {
    if (thread_index() < count) words[thread_index()] = 0;
}
