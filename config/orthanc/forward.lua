-- Forwards marks and their images to the node, and loses none while the node or Orthanc is down.
--
-- Orthanc's change log is the queue. This script keeps its position in a file beside Orthanc's
-- index, and sends through one asynchronous job at a time. It never waits, because Orthanc serves
-- no HTTP request and no C-FIND while a Lua callback runs.
--
-- List it last in "LuaScripts". It then also calls the callbacks that other scripts define.

local FORWARDED = {
  -- Marks. KO is for rejection notes, which take images out of the search.
  SR = true, SEG = true, RTSTRUCT = true, PR = true, KO = true,
  -- Images. Without this line the node fetches the marked series itself, and sees no new PET-CT.
  CT = true, PT = true,
}

local MODALITY = 'DICOMNODE'                    -- the node's name in "DicomModalities"
local OWN_MANUFACTURER = 'dicomnode-retrieval'  -- the node's answers are not sent back to it
local CHANGES_PER_JOB = 100
local OUTAGE_PAUSE_SECONDS = 10                 -- between tries while the node is down
local FIRST_RETRY_SECONDS = 5                   -- for a refused instance; doubles each time
local MAX_RETRY_SECONDS = 3600

local loadTime = os.date('!%Y%m%dT%H%M%S')
local statePath

-- The parts of the change log that are still to be sent. Each covers the sequence numbers above
-- `after` and up to `last`. The first has no end; the others hold instances that were refused.
local ranges
local job             -- the one in flight: its id, range, last sequence number and instance count
local pausedUntil = 0
local isStopping = false
local seriesCache = setmetatable({}, { __mode = 'v' })  -- emptied by the garbage collector

local function getJson(uri)
  local body = RestApiGet(uri, true)
  return body and ParseJson(body)
end

local function getChanges(after)
  return assert(getJson(string.format('/changes?since=%d&limit=%d', after, CHANGES_PER_JOB)))
end

-- A failure is only logged: after a restart, an older position sends some instances again.
local function saveRanges()
  local lines = {}
  for index, range in ipairs(ranges) do
    lines[index] = string.format('%d %d %d\n', range.after, range.last or 0, range.failureCount)
  end
  local temporaryPath = statePath .. '.new'
  local file = io.open(temporaryPath, 'w')
  local isSaved = file and file:write(table.concat(lines)) and file:close()
    -- On Windows, os.rename replaces no file.
    and (os.rename(temporaryPath, statePath)
         or os.remove(statePath) and os.rename(temporaryPath, statePath))
  if not isSaved then print('forward.lua: cannot write ' .. statePath) end
end

-- What Orthanc held before this script was installed is left to `dicomnode backfill`.
local function findInstallPosition()
  local position = math.max(assert(getJson('/changes?last')).Last - 10 * CHANGES_PER_JOB, 0)
  repeat
    local page = getChanges(position)
    for _, change in ipairs(page.Changes) do
      if change.Date >= loadTime then return position end
      position = change.Seq
    end
  until page.Done
  return position
end

local function loadRanges()
  local configuration = GetOrthancConfiguration()
  local directory = configuration.IndexDirectory or configuration.StorageDirectory
  statePath = (directory or 'OrthancStorage') .. '/forward-to-dicomnode.txt'
  local loaded, file = {}, io.open(statePath)
  if file then
    for after, last, failureCount in file:lines('n', 'n', 'n') do
      table.insert(loaded, { after = after, last = #loaded > 0 and last or nil,
                             failureCount = failureCount, dueTime = 0 })
    end
    file:close()
  end
  -- A position past the end of the change log belongs to a database that has been replaced.
  if not loaded[1] or getChanges(loaded[1].after).Last < loaded[1].after then
    loaded[1] = { after = findInstallPosition(), failureCount = 0, dueTime = 0 }
  end
  ranges = loaded
  saveRanges()
end

local function isForwarded(instanceId)
  local instance = getJson('/instances/' .. instanceId)  -- nil if it was deleted just now
  local seriesId = instance and instance.ParentSeries
  if not seriesId then return false end
  local series = seriesCache[seriesId] or getJson('/series/' .. seriesId)
  seriesCache[seriesId] = series
  local tags = series and series.MainDicomTags or {}
  return FORWARDED[tags.Modality] and tags.Manufacturer ~= OWN_MANUFACTURER
end

-- Returns the next instances of a range, the last sequence number that they cover, and whether
-- more changes follow. After a job has failed they go one by one, to find the refused instance.
local function readBatch(range)
  local page = getChanges(range.after)
  local instanceIds, last = {}, range.after
  for _, change in ipairs(page.Changes) do
    if range.last and change.Seq > range.last then break end
    if change.ChangeType == 'NewInstance' and isForwarded(change.ID) then
      if #instanceIds > 0 and range.after < (range.singlyUntil or 0) then
        return instanceIds, last, true
      end
      table.insert(instanceIds, change.ID)
    end
    last = change.Seq
  end
  if range.last and (page.Done or page.Last >= range.last) then
    return instanceIds, range.last, false
  end
  return instanceIds, last, not page.Done
end

local function advanceRange(range, last)
  range.after = last
  for index, other in ipairs(ranges) do
    if other == range and last == range.last then table.remove(ranges, index) end
  end
end

-- Submits the next job: new instances first, and then the refused ones that are due.
local function submitNextJob()
  if job or isStopping or os.time() < pausedUntil then return end
  if not ranges then loadRanges() end
  for _, range in ipairs(table.move(ranges, 1, #ranges, 1, {})) do
    if range.dueTime <= os.time() then
      local instanceIds, last, hasMore = readBatch(range)
      -- A job without instances calls nobody, and lets other callbacks run before the next page.
      if #instanceIds > 0 or hasMore then
        local request = '{"Synchronous": false, "Resources": %s}'
        local resources = #instanceIds > 0 and DumpJson(instanceIds, true) or '[]'
        local uri = '/modalities/' .. MODALITY .. '/store'
        local reply = RestApiPost(uri, request:format(resources), true)
        if reply then
          job = { id = ParseJson(reply).ID, range = range, last = last, count = #instanceIds }
        else
          pausedUntil = os.time() + OUTAGE_PAUSE_SECONDS
        end
        return
      end
      advanceRange(range, last)
    end
  end
end

-- Moves a refused instance to a range of its own, or of the refused instances just before it.
local function deferRefusedInstance(range, last)
  local failureCount, deferred = range.failureCount + 1
  for _, other in ipairs(ranges) do
    if other.last == range.after and other.failureCount == failureCount then deferred = other end
  end
  if not deferred then
    deferred = { after = range.after, failureCount = failureCount }
    table.insert(ranges, deferred)
  end
  local delaySeconds = math.min(FIRST_RETRY_SECONDS * 2 ^ (failureCount - 1), MAX_RETRY_SECONDS)
  deferred.last, deferred.dueTime = last, os.time() + delaySeconds
  advanceRange(range, last)
  saveRanges()
end

local function onJobSuccess(jobId)
  if job and job.id == jobId then
    local finished = job
    job = nil
    advanceRange(finished.range, finished.last)
    saveRanges()
    submitNextJob()
  end
end

local function onJobFailure(jobId)
  if not (job and job.id == jobId) then return end
  local failed = job
  job = nil
  local details = (getJson('/jobs/' .. jobId) or {}).ErrorDetails or ''
  if details:find('connecting to AET', 1, true) then  -- no association, so no instance is at fault
    if not failed.isNodeBack then pausedUntil = os.time() + OUTAGE_PAUSE_SECONDS end
  elseif failed.count > 1 then
    failed.range.singlyUntil = failed.last
  else
    deferRefusedInstance(failed.range, failed.last)
  end
  submitNextJob()
end

-- Orthanc before 1.11.1 has no timer. The node sends a C-FIND when it starts, and periodically.
local function onFindRequest(_, origin)
  if origin.RemoteAet == (getJson('/modalities/' .. MODALITY .. '/configuration') or {}).AET then
    pausedUntil = 0
    if job then job.isNodeBack = true end
  end
  submitNextJob()
end

-- Runs `handler` before the callback of that name, if another script defines one. An error in it
-- is logged, and never fails the request that Orthanc is serving.
local function addCallback(name, handler, getDefaultResult)
  local previous = _G[name] or getDefaultResult or function() end
  _G[name] = function(...)
    local isOk, errorMessage = pcall(handler, ...)
    if not isOk then print('forward.lua: ' .. tostring(errorMessage)) end
    return previous(...)
  end
end

addCallback('Initialize', submitNextJob)
addCallback('OnStoredInstance', submitNextJob)
addCallback('OnStableStudy', submitNextJob)
addCallback('OnHeartBeat', submitNextJob)
addCallback('OnJobSuccess', onJobSuccess)
addCallback('OnJobFailure', onJobFailure)
addCallback('IncomingFindRequestFilter', onFindRequest, function(query) return query end)
addCallback('Finalize', function() isStopping = true end)
