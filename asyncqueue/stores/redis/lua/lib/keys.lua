-- A key's line has at most a running job, which has started, and behind it a pending one, which
-- hasn't. See `Store.add` for the rules, and merge.lua for what becomes of a third job.

-- Returns the pending and the running job of a key's line; nil for none.
function Keys.holders(line)
  local first, second = unpack(Lines.front(line, '2'))
  if first and first.started_at ~= '' then return second, first end
  return first, nil
end

-- These jobs are about to start an attempt.
function Keys.starting(jobs)
  for _, job in ipairs(jobs) do
    local place = job.flags ~= '' and Lines.place_of(job)
    if place and place.keep ~= '' then
      place.keep = ''
      Lines.save_place(job)
    elseif place and place.throttle ~= '' and job.started_at == '' then
      Recent.set(Recent.STARTED .. place.line, NOW, place.throttle)
    end
  end
end

-- A running job is about to wait out a retry. Returns the id of the pending job that supersedes it.
-- If there is none, one that is added before the retry starts will.
function Keys.successor_of_retry(job)
  local place = Lines.place_of(job)
  if not (place and place.is_key) then return nil end
  local pending = Keys.holders(place.line)
  if pending and pending.id ~= job.id then return pending.id end
  Lines.postpone_retention(job)
end

-- Cancels a job that is in no index. Whoever waited for it waits for its successor instead.
function Keys.supersede(job, successor_id, keep)
  local successor = Records.load(successor_id)
  if successor then
    local callbacks = Details.get(job, Flag.CALLBACKS) or ''
    Details.drop(job, Flag.CALLBACKS)
    for _, callback in ipairs(Util.split(callbacks)) do Callbacks.attach(successor, callback) end
    Details.share(successor, Details.get(job, Flag.OWNER))
    Records.save({successor})
  end
  Details.set(job, Flag.SUCCESSOR, successor_id)
  Finished.cancel({job}, Contract.SUPERSEDED, keep == Lines.FOR_EVER and '' or keep)
end
