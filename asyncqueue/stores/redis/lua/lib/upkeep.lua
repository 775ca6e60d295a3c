-- What time has made due, a batch at a time. It runs before a claim, so nobody needs to lead.

local MUTED_POLL = 250

function Upkeep.promote()
  if USES.expiry then Expiry.cancel_due() end
  local revoked = Locks.take_over_expired()
  Scheduled.promote_due()
  if USES.lines then
    for _, id in ipairs(revoked) do
      local lock = Revoked.find(id)
      if lock then Revoked.finish(id, lock) end
    end
  end
  if USES.limits then
    Rotation.reopen_due()
    local settings = Limits.settings()
    if settings.rescan and not Rotation.rescan(settings.rescan) then settings.rescan = false end
  end
end

-- Works out the deadline afresh. Returns when to look next, and whether a schedule is due.
function Upkeep.plan()
  local look_at = math.min(Index.earliest(K.scheduled), Index.earliest(K.active))
  if USES.expiry then look_at = math.min(look_at, Index.earliest(K.expiring)) end
  if USES.limits then
    look_at = Limits.settings().rescan and now or math.min(look_at, Index.earliest(K.throttled))
  end
  if Notifications.were_lately_refused() then look_at = math.min(look_at, now + MUTED_POLL) end
  local tick = Index.earliest(K.ticks)
  Deadline.reset(math.min(look_at, tick))
  return tick > now and math.min(look_at, tick) or look_at, tick <= now
end

-- Whether prune.lua has anything to do.
function Upkeep.is_prunable()
  local first = math.min(Index.earliest(K.expiry), Index.earliest(K.recent_ends))
  if USES.limits then
    first = math.min(first, Index.earliest(K.window_ends), Index.earliest(K.holds))
  end
  return first <= now or redis.call('EXISTS', K.discarded, K.moves) > 0
end

-- Deletes a batch each of spent windows, past holds, old facts and discarded journal entries.
-- Returns whether there may be more.
function Upkeep.sweep()
  local windows, holds = Index.due(K.window_ends), Index.due(K.holds)
  Util.bulk('HDEL', K.windows, windows)
  Util.bulk('ZREM', K.window_ends, windows)
  Util.bulk('ZREM', K.holds, holds)
  local most = math.max(#windows, #holds, Recent.prune())
  return Journal.sweep() or most == Contract.BATCH
end
