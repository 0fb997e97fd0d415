// llama.cpp's API takes large structs by value. These two functions are all that ctypes needs.

#include <cstring>

#include "llama.h"

extern "C" llama_context* peer_open(const char* path, int tokens, int threads) {
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(path, llama_model_default_params());
  if (!model) return nullptr;
  llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = tokens;
  options.n_threads = options.n_threads_batch = threads;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  llama_context* context = llama_init_from_model(model, options);
  // Otherwise the last layer's MLP runs on one token only, which is a quarter of the MLPs here.
  if (context) llama_set_embeddings_nextn(context, true, /*masked=*/false);
  return context;
}

// Runs a new prompt, and writes the logits of its last token. Returns 0, or llama.cpp's error.
extern "C" int peer_prefill(llama_context* context, const llama_token* prompt, int tokens,
                            float* logits) {
  llama_memory_clear(llama_get_memory(context), /*data=*/false);
  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (llama_pos position = 0; position < tokens; ++position) {
    llama_batch_ext_add_token(batch, 0, prompt[position]);
    llama_batch_ext_set_pos(batch, position, &position);
  }
  llama_batch_ext_set_output_logits(batch, tokens - 1, true);
  const int status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch);
  llama_batch_ext_free(batch);
  if (status) return status;
  const int words = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  std::memcpy(logits, llama_get_logits_ith(context, -1), words * sizeof(float));
  return 0;
}
