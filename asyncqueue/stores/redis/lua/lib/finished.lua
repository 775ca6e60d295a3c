-- Finished jobs. Each state's set has ids scored by finish time; K.expiry, by retention's end.

function Finished.index(state)
  if state == State.COMPLETED then return K.completed end
  return state == State.FAILED and K.failed or K.cancelled
end

-- Ends jobs that are in no index. Each carries its `keep`: milliseconds, or empty for ever.
function Finished.add(jobs, state)
  if not jobs[1] then return end
  local entries, expiries, keep, kept_until = {}, {}, nil, nil
  for i = 1, #jobs do
    local job = jobs[i]
    job.state, job.since = state, NOW
    if USES.lines and state == State.FAILED and job.flags ~= '' then Lines.block(job) end
    entries[2 * i - 1], entries[2 * i] = NOW, job.id
    if job.keep ~= '' then
      if job.keep ~= keep then keep, kept_until = job.keep, Util.text(now + job.keep) end
      local size = #expiries
      expiries[size + 1], expiries[size + 2] = kept_until, job.id
    end
  end
  Notifications.changed(jobs, true)
  if USES.expiry then Expiry.forget(jobs) end
  Records.save(jobs)
  Util.bulk('ZADD', Finished.index(state), entries)
  Util.bulk('ZADD', K.expiry, expiries)
  if USES.callbacks then Callbacks.notify(jobs) end
  if USES.lines then Lines.leave(jobs) end
end

-- Cancels jobs that are in no index, for a reason of the store's own.
function Finished.cancel(jobs, failure, keep)
  for _, job in ipairs(jobs) do
    job.keep, job.pass_over = keep, ''
    Errors.add(job, failure)
  end
  Finished.add(jobs, State.CANCELLED)
end
