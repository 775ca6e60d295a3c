-- Journals. All of a queue's share the same few keys, since a script must be given its keys.
-- A job's details have its journal's number and the order of its latest entry.
--
--   K.topics     path -> total NUL last_at NUL; once trimmed, also first NUL offset NUL swept NUL
--   K.entries    path NUL index -> time, a space and the order unless that is 0; NUL id NUL data
--   K.entry_ids  path NUL id NUL index, all with score 0; a trimmed topic also has path NUL NUL
--   K.discarded  the numbers of journals whose jobs are gone, and the paths of trimmed topics
--
-- A topic's path is its journal's number, NUL and its name. A number is never used again, so a
-- journal of any size is gone in one step, and its room is reclaimed a batch at a time. Trimming is
-- as quick. An entry's index is its position plus the topic's `offset`, and never goes back, even
-- when the topic is removed. Entries below the position `first` are dead, and those below the index
-- `swept` have been reclaimed.

-- How many more entries this script may reclaim.
local room = 1000

local function read_topic(path)
  local topic = {path = path, total = 0, last_at = 0, first = 0, offset = 0, swept = 0}
  local stored = path and redis.call('HGET', K.topics, path)
  if stored then
    local total, last_at, at = struct.unpack('ss', stored)
    topic.total, topic.last_at = tonumber(total), tonumber(last_at)
    if at <= #stored then
      local first, offset, swept = struct.unpack('sss', stored, at)
      topic.first, topic.offset, topic.swept = tonumber(first), tonumber(offset), tonumber(swept)
      topic.is_trimmed = true
    end
  end
  return topic
end

local function save_topic(topic)
  local stored = Util.text(topic.total) .. '\0' .. Util.text(topic.last_at) .. '\0'
  if topic.is_trimmed then
    stored = stored .. Util.text(topic.first) .. '\0' .. Util.text(topic.offset) .. '\0'
      .. Util.text(topic.swept) .. '\0'
  end
  redis.call('HSET', K.topics, topic.path, stored)
end

-- Reclaims a trimmed topic's dead entries while there is room, and saves it.
local function reclaim(topic)
  local fields, members, dead_end = {}, {}, topic.first + topic.offset
  while topic.swept < dead_end and room > 0 do
    local index = Util.text(topic.swept)
    local field = topic.path .. '\0' .. index
    local id = string.match(redis.call('HGET', K.entries, field) or '', '%z(%Z*)') or ''
    fields[#fields + 1], members[#members + 1] = field, topic.path .. '\0' .. id .. '\0' .. index
    topic.swept, room = topic.swept + 1, room - 1
  end
  Util.bulk('HDEL', K.entries, fields)
  Util.bulk('ZREM', K.entry_ids, members)

  if topic.swept < dead_end then
    redis.call('ZADD', K.discarded, '0', topic.path)
  else
    redis.call('ZREM', K.discarded, topic.path)
  end
  -- The member without an id lists a topic that may have no entries left.
  if topic.swept < dead_end or topic.total > 0 then
    redis.call('ZADD', K.entry_ids, '0', topic.path .. '\0\0')
    save_topic(topic)
  else
    redis.call('ZREM', K.entry_ids, topic.path .. '\0\0')
    redis.call('HDEL', K.topics, topic.path)
  end
end

-- A job's journal, which has no `number` until its first write. Journal.close saves any changes.
function Journal.open(job)
  local number, order = string.match(Details.get(job, Flag.JOURNAL) or '', '(%d+) (%d+)')
  return {job = job, number = number, order = tonumber(order) or 0, topics = {}}
end

function Journal.topic(journal, name)
  local topic = journal.topics[name]
  if not topic then
    topic = read_topic(journal.number and journal.number .. '\0' .. name)
    topic.name, journal.topics[name] = name, topic
  end
  return topic
end

local function prepare_write(journal, topic)
  journal.number = journal.number or Util.text(Lanes.reserve(1) + 1)
  topic.path = topic.path or journal.number .. '\0' .. topic.name
  journal.has_changed, topic.has_changed = true, true
end

function Journal.close(journal)
  if not journal.has_changed then return end
  for _, topic in pairs(journal.topics) do
    if topic.was_just_trimmed then
      reclaim(topic)
    elseif topic.has_changed then
      save_topic(topic)
    end
  end
  if Details.set(journal.job, Flag.JOURNAL, journal.number .. ' ' .. Util.text(journal.order)) then
    Records.save({journal.job})
  end
end

local function has_entry(topic, id)
  if topic.total + topic.offset == 0 then return false end
  local name = topic.path .. '\0' .. id
  local member = Index.under(K.entry_ids, name, '1')[1]
  if not member then return false end
  local index = tonumber(string.sub(member, #name + 2)) or -1
  if index >= topic.first + topic.offset then return true end
  redis.call('ZREM', K.entry_ids, member)
  return false
end

-- Adds an entry, in its stored form, at the end of a topic.
function Journal.push(journal, topic, id, entry)
  prepare_write(journal, topic)
  local index = Util.text(topic.total + topic.offset)
  topic.total = topic.total + 1
  redis.call('HSET', K.entries, topic.path .. '\0' .. index, entry)
  redis.call('ZADD', K.entry_ids, '0', topic.path .. '\0' .. id .. '\0' .. index)
end

-- Drops the entries below a position; or the whole topic, if that is nil.
function Journal.trim(journal, topic, before)
  if before and before <= topic.first or not before and topic.total == 0 then return end
  prepare_write(journal, topic)
  if not before or before > topic.total then
    topic.offset = topic.offset + topic.total - (before or 0)
    topic.total = before or 0
  end
  if not before then topic.last_at = 0 end
  topic.first, topic.is_trimmed, topic.was_just_trimmed = before or 0, true, true
end

local function append(journal, topic, request, at)
  local id, finished_too, limit, unless, time, order, data_at = struct.unpack('ssssss', request, at)
  if has_entry(topic, id) then return 'repeated' end
  if finished_too == '' and State.is_final(journal.job.state) then return 'finished' end
  if unless ~= '' and Journal.topic(journal, unless).total > 0 then return 'finished' end
  if topic.total - topic.first >= (tonumber(limit) or math.huge) then return 'full' end

  order = tonumber(order) or journal.order + 1
  journal.order = math.max(journal.order, order)
  topic.last_at = math.max(topic.last_at, tonumber(time) or now)
  local stamp = Util.text(topic.last_at) .. (order > 0 and ' ' .. Util.text(order) or '')
  Journal.push(journal, topic, id, stamp .. '\0' .. id .. '\0' .. string.sub(request, data_at))
  return 'added'
end

-- Applies an append or a trim (see encoding.py), and returns what `Appended` lists.
function Journal.write(journal, request)
  local _, name, token, kind, at = struct.unpack('ssss', request)
  if token ~= '' and journal.job.token ~= token then return 'unlocked' end
  local topic = Journal.topic(journal, name)
  if kind == 'append' then return append(journal, topic, request, at) end
  Journal.trim(journal, topic, tonumber((struct.unpack('s', request, at))))
  return 'added'
end

function Journal.entry(topic, position)
  return redis.call('HGET', K.entries, topic.path .. '\0' .. Util.text(position + topic.offset))
end

-- All the topics that a journal has.
function Journal.topics(journal)
  local number, topics, name = journal.number, {}, nil
  while number do
    local from = '[' .. number .. '\0' .. (name and name .. '\1' or '')
    local member = redis.call(
      'ZRANGEBYLEX', K.entry_ids, from, '(' .. number .. '\1', 'LIMIT', '0', '1')[1]
    if not member then break end
    name = select(2, struct.unpack('ss', member))
    local topic = Journal.topic(journal, name)
    if topic.total > 0 then topics[#topics + 1] = topic end
  end
  return topics
end

local function reclaim_journal(number)
  local members = Index.under(K.entry_ids, number, room)
  local entries, topics = {}, {}
  for i, member in ipairs(members) do
    local _, name, _, index_at = struct.unpack('sss', member)
    local path = number .. '\0' .. name
    entries[i] = path .. '\0' .. string.sub(member, index_at)
    if path ~= topics[#topics] then topics[#topics + 1] = path end
  end
  Util.bulk('HDEL', K.entries, entries)
  Util.bulk('HDEL', K.topics, topics)
  Util.bulk('ZREM', K.entry_ids, members)
  room = room - #members
  if room > 0 then redis.call('ZREM', K.discarded, number) end
end

-- Reclaims the room of a batch of discarded entries. Returns whether there may be more.
function Journal.sweep()
  -- A journal's trimmed topics sort after it and go first, since they know of entries whose ids
  -- have been forgotten.
  for _, name in ipairs(redis.call('ZREVRANGE', K.discarded, 0, Contract.BATCH - 1)) do
    if room == 0 then break end
    if not string.find(name, '%z') then
      reclaim_journal(name)
    else
      reclaim(read_topic(name))
    end
  end
  return redis.call('EXISTS', K.discarded) == 1
end

function Journal.discard(jobs)
  for _, job in ipairs(jobs) do
    local number = job.flags ~= '' and Journal.open(job).number
    if number then redis.call('ZADD', K.discarded, '0', number) end
  end
end
