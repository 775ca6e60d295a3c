-- Deletes all that is kept under these ids. It needs no record, so a corrupt one can't block it.

local function erase(ids)
  for _, key in ipairs({K.jobs, K.payloads, K.results, K.errors, K.progress}) do
    bulk('HDEL', key, ids)
  end
  for _, key in ipairs({K.completed, K.failed, K.cancelled, K.expiry}) do
    bulk('ZREM', key, ids)
  end
end
