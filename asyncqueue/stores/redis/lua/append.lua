#!lua flags=allow-oom
-- Appends to journals, and trims them. It runs on a full server, where workflows must still get to
-- their ends. The part `start` lets a write add its job first.
--
-- In:  the writes (see encoding.py); with `start`, each is followed by its framed job, or by empty
-- Out: for each, what `Appended` lists

local journals, ids = {}, {}

-- Returns nil if there is no such job, or if it has set out for another queue.
local function journal_of(id)
  if not journals[id] then
    local job = Records.load(id)
    journals[id] = job and not Flag.has(job, Flag.MOVING) and Journal.open(job) or nil
    ids[#ids + 1] = id
  end
  return journals[id]
end

local function close(id)
  local journal = journals[id]
  journals[id] = nil
  if not (journal and journal.has_changed) then return end
  Journal.close(journal)
  if not Suspension.resume_if_met(journal) then Notifications.changed({journal.job}) end
end

local function write(request, start)
  local id = struct.unpack('s', request)
  if WITH.start and start ~= '' then
    -- Adding a job may change this one, or others.
    for _, each in ipairs(ids) do close(each) end
    ids = {}
    if type(Insert.jobs(Util.unframe(start))[1]) == 'table' then return 'conflict' end
  end
  local journal = journal_of(id)
  return journal and Journal.write(journal, request) or 'missing'
end

local answers = {}
for at = 1, #ARGV, WITH.start and 2 or 1 do
  answers[#answers + 1] = write(ARGV[at], ARGV[at + 1])
  -- A replay writes too, because WAIT covers only what came before its connection's last write.
  if answers[#answers] == 'repeated' then redis.call('HSET', K.meta, 'format', Build.FORMAT) end
end
for _, id in ipairs(ids) do close(id) end
Notifications.send()
return answers
